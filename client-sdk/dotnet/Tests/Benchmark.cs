using System.Diagnostics;

namespace Tests;

/// <summary>A local acquire and release on a real lease, beside ConcurrencyLimiter, and the memory of waiting tasks.</summary>
public static class Benchmark
{
    private const int Rounds = 500_000;
    private const int Pairs = 21;
    private const int Waiters = 10_000;

    public static async Task RunAsync()
    {
        using var node = await Node.StartAsync("--max-concurrent 100");
        using var client = new FleetcapClient(node.Address);
        using var ours = client.CreateLimiter("vendor", new() { QueueLimit = Waiters, MaxWait = Patience });
        using var peer = new ConcurrencyLimiter(new() { PermitLimit = 100, QueueLimit = Waiters });
        await ours.WaitUntilReadyAsync();
        foreach (var (name, time) in new (string, Func<RateLimiter, Task>)[] { ("AcquireAsync", AcquireAsync), ("AttemptAcquire", Attempt) })
        {
            var pairs = new List<(double Ours, double Peer)>();
            while (pairs.Count < Pairs)
            {
                pairs.Add((await NanosecondsEach(() => time(ours)), await NanosecondsEach(() => time(peer))));
            }
            var median = pairs.OrderBy(pair => pair.Ours / pair.Peer).ElementAt(Pairs / 2);
            Console.WriteLine($"{name}: {median.Ours:F0} ns against {median.Peer:F0} ns, a ratio of {median.Ours / median.Peer:F2}");
        }

        var held = await Task.WhenAll(Enumerable.Range(0, 100).Select(_ => ours.AcquireAsync().AsTask()));
        var before = Usage();
        var waiting = Enumerable.Range(0, Waiters).Select(_ => ours.AcquireAsync().AsTask()).ToList();
        Equal(ours.GetStatistics().CurrentQueuedCount, Waiters);
        var after = Usage();
        Console.WriteLine($"{Waiters} waiting tasks: {(after.Bytes - before.Bytes) / 1e6:F1} MB and {after.Threads - before.Threads} threads more");
        Array.ForEach(held, lease => lease.Dispose());
        await Task.WhenAll(waiting.Select(async lease => (await lease).Dispose()));
    }

    private static (long Bytes, int Threads) Usage()
    {
        GC.Collect(2, GCCollectionMode.Aggressive, blocking: true, compacting: true);
        return (Environment.WorkingSet, Process.GetCurrentProcess().Threads.Count);
    }

    private static async Task<double> NanosecondsEach(Func<Task> rounds)
    {
        var began = Stopwatch.GetTimestamp();
        await rounds();
        return Stopwatch.GetElapsedTime(began).TotalNanoseconds / Rounds;
    }

    private static async Task AcquireAsync(RateLimiter limiter)
    {
        for (var round = 0; round < Rounds; round++)
        {
            using var lease = await limiter.AcquireAsync();
            _ = lease.IsAcquired ? 0 : throw new InvalidOperationException("refused");
        }
    }

    private static Task Attempt(RateLimiter limiter)
    {
        for (var round = 0; round < Rounds; round++)
        {
            using var lease = limiter.AttemptAcquire();
            _ = lease.IsAcquired ? 0 : throw new InvalidOperationException("refused");
        }
        return Task.CompletedTask;
    }
}
