using System.Collections.Concurrent;

namespace Fleetcap.Interop;

/// <summary>The package's one lasting thread. Native threads never call .NET, so this fetches their news.</summary>
internal static class Dispatcher
{
    private const ulong LogToken = 0;
    private static ulong _lastToken;

    static Dispatcher()
    {
        if (Native.LibraryVersion() < Native.AbiVersion)
        {
            throw new InvalidOperationException("libfleetcap_ffi is older than this package; deploy the one that came with it.");
        }
        Native.NewQueue(out var queue).Checked();
        Queue = queue;
        // It fails if another copy of this assembly has the logs.
        Native.StartLogs(queue, LogToken);
        AppDomain.CurrentDomain.ProcessExit += (_, _) =>
        {
            Native.Exit();
            // A logger that blocks must not hold up the exit.
            Task.Run(Logs.Write).Wait(TimeSpan.FromSeconds(1));
        };
        new Thread(Run) { Name = "fleetcap", IsBackground = true }.UnsafeStart();
    }

    public static ulong Queue { get; }

    public static ConcurrentDictionary<ulong, NativeWait> Waits { get; } = new();

    public static ulong NewToken() => Interlocked.Increment(ref _lastToken);

    private static void Run()
    {
        for (var tokens = new ulong[256]; ;)
        {
            Native.TakeTokens(Queue, uint.MaxValue, tokens, (nuint)tokens.Length, out var count).Checked();
            foreach (var token in tokens.AsSpan(0, (int)count))
            {
                if (token == LogToken)
                {
                    // A logger may block, and a call that has lost its lease must not wait behind it.
                    ThreadPool.UnsafeQueueUserWorkItem(_ => Logs.Write(), null);
                }
                else if (Waits.TryGetValue(token, out var wait))
                {
                    wait.Poll();
                }
            }
        }
    }
}
