using System.Threading.RateLimiting;

namespace Fleetcap;

/// <summary>One limiter for all keys. The agent keeps what each key needs, and forgets those that are idle.</summary>
internal sealed class KeyedLimiter<TResource>(FleetcapLimiter limiter, Func<TResource, string?> keyOf, Func<string?, FleetcapLimiter> limiterOf)
    : PartitionedRateLimiter<TResource>
{
    /// <summary>The totals are over all keys.</summary>
    public override RateLimiterStatistics GetStatistics(TResource resource)
    {
        using var ofKey = limiterOf(keyOf(resource));
        var (now, totals) = (ofKey.GetStatistics(), limiter.GetStatistics());
        return new()
        {
            CurrentAvailablePermits = now.CurrentAvailablePermits,
            CurrentQueuedCount = now.CurrentQueuedCount,
            TotalSuccessfulLeases = totals.TotalSuccessfulLeases,
            TotalFailedLeases = totals.TotalFailedLeases,
        };
    }

    protected override RateLimitLease AttemptAcquireCore(TResource resource, int permitCount) =>
        permitCount == 0 ? Probe(resource) : limiter.Attempt(keyOf(resource), permitCount);

    protected override ValueTask<RateLimitLease> AcquireAsyncCore(TResource resource, int permitCount, CancellationToken cancellationToken) =>
        permitCount == 0 ? new(Probe(resource)) : limiter.AcquireAsync(keyOf(resource), permitCount, cancellationToken);

    protected override void Dispose(bool disposing)
    {
        limiter.Dispose();
        base.Dispose(disposing);
    }

    private FleetcapLease Probe(TResource resource)
    {
        using var ofKey = limiterOf(keyOf(resource));
        return ofKey.Probe();
    }
}
