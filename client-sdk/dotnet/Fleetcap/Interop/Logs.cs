using System.Collections.Immutable;
using Microsoft.Extensions.Logging;

namespace Fleetcap.Interop;

/// <summary>Passes the process's native log lines to the newest client that has a logger.</summary>
internal static partial class Logs
{
    private static readonly Lock _writing = new();
    private static ImmutableList<ILogger> _loggers = [];

    public static void Add(ILogger logger) => ImmutableInterlocked.Update(ref _loggers, all => all.Add(logger));

    public static void Remove(ILogger logger) => ImmutableInterlocked.Update(ref _loggers, all => all.Remove(logger));

    public static void Write()
    {
        lock (_writing)
        {
            while (Native.NextLog(out var handle) == Status.Ok && handle != 0)
            {
                using var line = new NativeObject(handle);
                var level = line.Text("level") switch
                {
                    "error" => LogLevel.Error,
                    "warning" => LogLevel.Warning,
                    _ => LogLevel.Information,
                };
                var text = line.Text("message");
                try
                {
                    if (_loggers is [.., var newest])
                    {
                        WriteLine(newest, level, text);
                    }
                }
                catch (Exception)
                {
                    // A logger that fails, or has been disposed, must not end the process.
                }
            }
        }
    }

    [LoggerMessage(Message = "{Text}")]
    private static partial void WriteLine(ILogger logger, LogLevel level, string text);
}
