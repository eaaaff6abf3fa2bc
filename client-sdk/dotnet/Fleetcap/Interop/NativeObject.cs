using System.Text;

namespace Fleetcap.Interop;

/// <summary>Owns a handle. A stale one is only an error, so unlike a SafeHandle it need not count its users.</summary>
internal sealed class NativeObject(ulong handle) : IDisposable
{
    ~NativeObject() => Native.Free(Handle);

    /// <summary>Keep the object alive while this is used.</summary>
    public ulong Handle { get; } = handle;

    public string Text(string name)
    {
        for (var buffer = new byte[256]; ;)
        {
            Native.GetText(Handle, name, buffer, (nuint)buffer.Length, out var length).Checked();
            GC.KeepAlive(this);
            if (length < (nuint)buffer.Length)
            {
                return Encoding.UTF8.GetString(buffer, 0, (int)length);
            }
            buffer = new byte[2 * length];
        }
    }

    public double Number(string name)
    {
        Native.GetNumber(Handle, name, out var number).Checked();
        GC.KeepAlive(this);
        return number;
    }

    public void Dispose()
    {
        Native.Free(Handle);
        GC.SuppressFinalize(this);
    }
}
