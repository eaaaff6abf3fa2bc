using System.Diagnostics;
using System.Text;
using System.Threading.RateLimiting;
using Fleetcap.Interop;

namespace Fleetcap;

/// <summary>
/// A pod's handle on a limit. Its leases are <see cref="FleetcapLease"/>s, and a permit count is the call's cost.
/// A count of 0 takes nothing and never waits: it only asks whether the pod has an idle permit.
/// </summary>
public sealed class FleetcapLimiter : RateLimiter
{
    /// <summary>Most acquires do not wait, and so leave their token for the next.</summary>
    [ThreadStatic]
    private static ulong _spareToken;

    private readonly NativeObject _bulkhead;
    private readonly string _limit;
    private readonly CancellationTokenSource _disposed = new();
    private long _admitted;
    private long _refused;
    private (long Leases, long At) _lastBusy = (0, Stopwatch.GetTimestamp());

    internal FleetcapLimiter(NativeObject bulkhead, string limit) => (_bulkhead, _limit) = (bulkhead, limit);

    /// <summary>How long it has been seen unused, or null if it is in use.</summary>
    public override TimeSpan? IdleDuration
    {
        get
        {
            var leases = Interlocked.Read(ref _admitted) + Interlocked.Read(ref _refused);
            if (leases == _lastBusy.Leases && _bulkhead.Number("running_calls") + _bulkhead.Number("waiting_calls") == 0)
            {
                return Stopwatch.GetElapsedTime(_lastBusy.At);
            }
            _lastBusy = (leases, Stopwatch.GetTimestamp());
            return null;
        }
    }

    /// <summary>ASP.NET Core attempts before it acquires, and a real miss would be counted as a refused call.</summary>
    internal bool MissesQuietly { get; init; }

    private bool HasIdlePermit => _bulkhead.Number("idle_permits") > 0;

    /// <summary>The permits and the queue are this pod's, for the limiter's class and key.</summary>
    public override RateLimiterStatistics GetStatistics() => new()
    {
        CurrentAvailablePermits = (long)_bulkhead.Number("idle_permits"),
        CurrentQueuedCount = (long)_bulkhead.Number("waiting_calls"),
        TotalSuccessfulLeases = Interlocked.Read(ref _admitted),
        TotalFailedLeases = Interlocked.Read(ref _refused),
    };

    /// <summary>Takes a local permit, or else borrows one, or else waits in the queue if there is one.</summary>
    /// <param name="key">The call's tenant, or null for the limiter's own.</param>
    /// <param name="cost">What the call costs, on limits that count cost.</param>
    /// <param name="cancellationToken">If it is cancelled when the lease is disposed, the permit lingers.</param>
    public unsafe ValueTask<FleetcapLease> AcquireLeaseAsync(string? key = null, int cost = 1, CancellationToken cancellationToken = default)
    {
        if (cancellationToken.IsCancellationRequested)
        {
            return ValueTask.FromCanceled<FleetcapLease>(cancellationToken);
        }
        ulong token = _spareToken != 0 ? _spareToken : _spareToken = Dispatcher.NewToken(), result;
        Status status;
        fixed (byte* text = TextOf(key))
        {
            status = Native.Acquire(_bulkhead.Handle, text, NativeCost(cost), Dispatcher.Queue, token, &result).Checked();
        }
        if (status != Status.Pending)
        {
            return new(LeaseOf(status, result, cancellationToken));
        }
        _spareToken = 0;
        return WaitAsync(result, token, cancellationToken);
    }

    /// <summary>Waits up to 30 s for a valid lease from the control plane, and says whether the pod has one. It is optional.</summary>
    public async Task<bool> WaitUntilReadyAsync(CancellationToken cancellationToken = default)
    {
        var token = Dispatcher.NewToken();
        var status = Native.WaitForLease(_bulkhead.Handle, Dispatcher.Queue, token, out var result);
        (status, result) = await NativeWait.AnswerAsync(status, result, token, cancellationToken).ConfigureAwait(false);
        Native.Free(result);
        GC.KeepAlive(this);
        return status == Status.Ok;
    }

    internal unsafe FleetcapLease Attempt(string? key, int cost)
    {
        ulong result;
        fixed (byte* text = TextOf(key))
        {
            var status = Native.TryAcquire(_bulkhead.Handle, text, NativeCost(cost), &result).Checked();
            return LeaseOf(status, result, default);
        }
    }

    internal ValueTask<RateLimitLease> AcquireAsync(string? key, int cost, CancellationToken cancellationToken)
    {
        var acquiring = AcquireLeaseAsync(key, cost, cancellationToken);
        return acquiring.IsCompletedSuccessfully ? new(acquiring.Result) : Widened(acquiring);

        static async ValueTask<RateLimitLease> Widened(ValueTask<FleetcapLease> acquiring) => await acquiring.ConfigureAwait(false);
    }

    internal FleetcapLease Probe() => HasIdlePermit ? new() : Miss();

    /// <summary>Takes a permit that this pod already has. A miss asks for one, so that a later attempt may succeed.</summary>
    protected override RateLimitLease AttemptAcquireCore(int permitCount) =>
        permitCount == 0 ? Probe() : MissesQuietly && !HasIdlePermit ? Miss() : Attempt(null, permitCount);

    /// <inheritdoc cref="AcquireLeaseAsync" path="/summary"/>
    protected override ValueTask<RateLimitLease> AcquireAsyncCore(int permitCount, CancellationToken cancellationToken) =>
        permitCount == 0 ? new(Probe()) : AcquireAsync(null, permitCount, cancellationToken);

    /// <summary>Refuses the calls that are waiting, and leaves leases valid. DisposeAsync calls it too.</summary>
    protected override void Dispose(bool disposing)
    {
        _bulkhead.Dispose();
        _disposed.Cancel();
        base.Dispose(disposing);
    }

    private static byte[]? TextOf(string? key) => key is null ? null : Encoding.UTF8.GetBytes(Pairs.Key(key) + '\0');

    /// <summary>0 leaves the bulkhead's own cost of 1, and so saves copying it.</summary>
    private static uint NativeCost(int cost)
    {
        ArgumentOutOfRangeException.ThrowIfNegative(cost);
        return cost == 1 ? 0 : (uint)cost;
    }

    private FleetcapLease Miss() => new(new FleetcapRefusal(_limit, "full", "this pod has no permit free"));

    private async ValueTask<FleetcapLease> WaitAsync(ulong task, ulong token, CancellationToken caller)
    {
        using var either = CancellationTokenSource.CreateLinkedTokenSource(caller, _disposed.Token);
        try
        {
            var (status, result) = await NativeWait.AnswerAsync(Status.Pending, task, token, either.Token).ConfigureAwait(false);
            return LeaseOf(status, result, caller);
        }
        catch (OperationCanceledException)
        {
            caller.ThrowIfCancellationRequested();
            return new(new FleetcapRefusal(_limit, "shutting_down", "the limiter has been disposed"));
        }
    }

    private FleetcapLease LeaseOf(Status status, ulong result, CancellationToken caller)
    {
        Interlocked.Increment(ref status == Status.Ok ? ref _admitted : ref _refused);
        return status == Status.Ok ? new(result, caller) : new(new FleetcapRefusal(new NativeObject(result)));
    }
}
