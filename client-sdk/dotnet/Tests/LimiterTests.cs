using System.Diagnostics;
using System.Runtime.CompilerServices;

namespace Tests;

/// <summary>What RateLimiter's users rely on.</summary>
public static class LimiterTests
{
    private static readonly FleetcapLimiterOptions _queued = new() { QueueLimit = 10_000, MaxWait = Timeout.InfiniteTimeSpan };

    public static async Task ALeaseIsGivenBackOnceAndAStaleOneTouchesNoOther()
    {
        using var client = Local(1);
        using var limiter = client.CreateLimiter("vendor");
        var stale = (FleetcapLease)limiter.AttemptAcquire();
        stale.Dispose();
        using var held = await limiter.AcquireAsync();
        stale.Dispose();
        stale.Record(FleetcapOutcome.Failed);
        Equal((held.IsAcquired, limiter.AttemptAcquire(0).IsAcquired, limiter.IdleDuration), (true, false, null));

        var refused = await limiter.AcquireAsync();
        Equal(string.Join(',', refused.GetAllMetadata()), "[REASON_PHRASE, full]");
        var statistics = limiter.GetStatistics();
        Equal((statistics.CurrentAvailablePermits, statistics.TotalSuccessfulLeases, statistics.TotalFailedLeases), (0, 2, 1));
        held.Dispose();
        Equal((limiter.AttemptAcquire(0).IsAcquired, client.Metric("outcomes_total", "failed")), (true, 0));
        await Eventually(() => limiter.IdleDuration > TimeSpan.Zero);
    }

    public static async Task TenThousandTasksWaitWithNoThreadForEachAndAreServedInOrder()
    {
        using var client = Local(1);
        using var limiter = client.CreateLimiter("vendor", _queued);
        var (held, served) = (limiter.AttemptAcquire(), new List<int>());
        var calls = Enumerable.Range(0, 10_000).Select(async number =>
        {
            using var lease = await limiter.AcquireAsync();
            served.Add(number);
        }).ToList();
        Equal(limiter.GetStatistics().CurrentQueuedCount, 10_000);
        True(Process.GetCurrentProcess().Threads.Count < 100);
        held.Dispose();
        await Task.WhenAll(calls);
        True(served.SequenceEqual(Enumerable.Range(0, 10_000)));
    }

    public static async Task CancellationsThatRaceWithGrantsLoseNoPermit()
    {
        using var client = Local(2, TimeSpan.Zero);
        using var limiter = client.CreateLimiter("vendor", _queued);
        var running = 0;
        await Task.WhenAll(Enumerable.Range(0, 8).Select(_ => Task.Run(async () =>
        {
            for (var round = 0; round < 500; round++)
            {
                var cancel = new CancellationTokenSource();
                var acquiring = limiter.AcquireAsync(1, cancel.Token).AsTask();
                await Task.Yield();
                cancel.Cancel();
                await ((Task)acquiring).ConfigureAwait(ConfigureAwaitOptions.SuppressThrowing);
                using var lease = acquiring.IsCanceled ? await limiter.AcquireAsync() : acquiring.Result;
                True(Interlocked.Increment(ref running) <= 2);
                await Task.Yield();
                Interlocked.Decrement(ref running);
            }
        })));
        await Eventually(() => limiter.GetStatistics() is { CurrentAvailablePermits: 2, CurrentQueuedCount: 0 });
    }

    public static async Task ACollectedLeaseIsGivenBackOnceAndAReachableOneIsNot()
    {
        using var client = Local(3, TimeSpan.Zero);
        using var limiter = client.CreateLimiter("vendor");
        using var kept = limiter.AttemptAcquire();
        Forget(limiter);
        await Eventually(() => Collect() && limiter.GetStatistics().CurrentAvailablePermits == 2);
        Equal((client.Metric("in_flight"), client.Metric("calls_total", "cancelled")), (1, 2));

        [MethodImpl(MethodImplOptions.NoInlining)]
        static void Forget(RateLimiter limiter)
        {
            limiter.AttemptAcquire();
            True(((FleetcapLease)limiter.AttemptAcquire()).Lost.CanBeCanceled);
        }
    }

    public static async Task ACancelledOrFailedCallKeepsItsPermitForTheLinger()
    {
        using var client = Local(2, TimeSpan.FromHours(1));
        using var limiter = client.CreateLimiter("vendor");
        using var cancel = new CancellationTokenSource();
        using (await limiter.AcquireAsync(1, cancel.Token))
        {
            cancel.Cancel();
        }
        using (var lease = await limiter.AcquireLeaseAsync())
        {
            lease.Record(FleetcapOutcome.Failed);
        }
        Equal(client.Metric("in_flight"), 2);
    }

    public static async Task DisposingRefusesWaitersAndLeavesLeasesValid()
    {
        using var client = Local(1);
        var limiter = client.CreateLimiter("vendor", _queued);
        var (held, waiting) = (await limiter.AcquireLeaseAsync(), limiter.AcquireLeaseAsync());
        await limiter.DisposeAsync();
        Equal((await waiting).Refusal?.Reason, "shutting_down");
        await Throws<ObjectDisposedException>(async () => await limiter.AcquireAsync());

        var shutdown = client.ShutdownAsync();
        Equal((await client.CreateLimiter("vendor").AcquireLeaseAsync()).Refusal?.Reason, "shutting_down");
        True(!shutdown.IsCompleted && !held.Lost.IsCancellationRequested && !client.IsReady);
        held.Dispose();
        await shutdown;
    }

    public static async Task AMistakeIsNamed()
    {
        using var client = Local(1);
        static Task Make(Func<object> make) => Task.Run(make);
        await Throws<ArgumentException>(() => Make(() => new FleetcapClient("nowhere")), "use HOST:PORT");
        await Throws<ArgumentException>(() => Make(() => client.CreateLimiter("vendor", new() { QueueLimit = -1 })), "queue_limit");
        await Throws<ArgumentException>(() => Make(() => client.CreateLimiter("vendor", new() { MaxWait = -Patience })), "max_wait");
        await Throws<ArgumentException>(() => Make(() => client.CreateLimiter("ven\0dor")), "NUL");
        await Throws<ArgumentException>(() => Make(() => new FleetcapHandler(client, "vendor", new() { SettleHeader = "a b" })), "header");
    }
}
