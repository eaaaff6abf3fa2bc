namespace Fleetcap.Interop;

/// <summary>
/// Cancels the tokens of lost leases, on threads of its own. Their callbacks hang up on the vendor, which cannot wait for a
/// starved thread pool. They may also block, so they cannot run on the dispatcher's thread.
/// </summary>
internal static class Canceller
{
    private const int MaxThreads = 32;
    private static readonly Queue<CancellationTokenSource> _due = new();
    private static int _threads;

    public static void Cancel(CancellationTokenSource source)
    {
        lock (_due)
        {
            _due.Enqueue(source);
            if (_threads < MaxThreads)
            {
                _threads++;
                new Thread(Run) { Name = "fleetcap-lost", IsBackground = true }.UnsafeStart();
            }
        }
    }

    private static void Run()
    {
        while (Next() is { } source)
        {
            try
            {
                source.Cancel();
            }
            catch (AggregateException)
            {
                // The other callbacks have run, and a user's that throws must not end the process.
            }
        }
    }

    private static CancellationTokenSource? Next()
    {
        lock (_due)
        {
            if (!_due.TryDequeue(out var source))
            {
                _threads--;
            }
            return source;
        }
    }
}
