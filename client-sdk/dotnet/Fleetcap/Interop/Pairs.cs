using System.Globalization;
using System.Runtime.InteropServices;

namespace Fleetcap.Interop;

/// <summary>Settings or headers, copied for one native call.</summary>
internal sealed unsafe class Pairs : IDisposable
{
    /// <summary>It leaves out those whose value is null.</summary>
    public Pairs(params IEnumerable<(string Name, object? Value)> pairs)
    {
        var texts = pairs.Where(pair => pair.Value is not null)
            .Select(pair => (Name: Whole("A name", pair.Name), Value: Whole(pair.Name, TextOf(pair.Value!))))
            .ToList();
        First = (Pair*)NativeMemory.Alloc((nuint)texts.Count, (nuint)sizeof(Pair));
        foreach (var (name, value) in texts)
        {
            First[Count++] = new(Marshal.StringToCoTaskMemUTF8(name), Marshal.StringToCoTaskMemUTF8(value));
        }
    }

    public Pair* First { get; }

    public nuint Count { get; private set; }

    /// <summary>A key may come from any caller, so a NUL is replaced, as a lone surrogate is.</summary>
    public static string? Key(string? key) => key?.Replace('\0', '\uFFFD');

    /// <summary>Native code would see only the part before a NUL.</summary>
    public static string Whole(string name, string text) =>
        text.Contains('\0') ? throw new ArgumentException($"{name} contains a NUL character.") : text;

    public void Dispose()
    {
        foreach (var (name, value) in new Span<Pair>(First, (int)Count))
        {
            Marshal.FreeCoTaskMem(name);
            Marshal.FreeCoTaskMem(value);
        }
        NativeMemory.Free(First);
    }

    private static string TextOf(object value) => value switch
    {
        TimeSpan time => time == Timeout.InfiniteTimeSpan ? "inf" : TextOf(time.TotalSeconds),
        bool flag => flag ? "true" : "false",
        _ => string.Create(CultureInfo.InvariantCulture, $"{value}"),
    };
}
