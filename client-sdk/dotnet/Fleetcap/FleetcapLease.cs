using System.Threading.RateLimiting;
using Fleetcap.Interop;

namespace Fleetcap;

/// <summary>
/// One call's permit, or why it has none. Dispose it when the call is over. A refusal's metadata has
/// <see cref="MetadataName.ReasonPhrase"/>, and for a pause or a rate <see cref="MetadataName.RetryAfter"/>.
/// </summary>
public sealed class FleetcapLease : RateLimitLease
{
    private readonly CancellationToken _caller;
    private HeldPermit? _held;
    private CancellationTokenSource? _lost;
    private NativeObject? _receipt;
    private bool _hasFailed;

    /// <summary>For a permit count of 0.</summary>
    internal FleetcapLease()
    {
    }

    internal FleetcapLease(ulong permit, CancellationToken caller) => (_held, _caller) = (HeldPermit.Of(permit), caller);

    internal FleetcapLease(FleetcapRefusal refusal) => Refusal = refusal;

    /// <summary>The name of <see cref="Lost"/> among the metadata.</summary>
    public static MetadataName<CancellationToken> LostMetadata { get; } = MetadataName.Create<CancellationToken>("FLEETCAP_LOST");

    /// <inheritdoc/>
    public override bool IsAcquired => Refusal is null;

    /// <summary>Null if the call was admitted.</summary>
    public FleetcapRefusal? Refusal { get; }

    /// <summary>It is cancelled when the permit is about to go to another pod. The call must then stop: the cap rests on that.</summary>
    public CancellationToken Lost => (_lost ?? WatchLoss()).Token;

    /// <inheritdoc/>
    public override IEnumerable<string> MetadataNames => Refusal switch
    {
        null => [LostMetadata.Name],
        { RetryAfter: null } => [MetadataName.ReasonPhrase.Name],
        _ => [MetadataName.ReasonPhrase.Name, MetadataName.RetryAfter.Name],
    };

    /// <summary>0 once it is disposed, which every native function refuses. Keep the lease alive while this is used.</summary>
    internal ulong Permit
    {
        get
        {
            // Once it is released, the holder may be given another lease's permit.
            var handle = Volatile.Read(ref _held)?.Handle ?? 0;
            Interlocked.MemoryBarrier();
            return _held is null ? 0 : handle;
        }
    }

    /// <inheritdoc/>
    public override bool TryGetMetadata(string metadataName, out object? metadata)
    {
        metadata = Refusal switch
        {
            null when metadataName == LostMetadata.Name => Lost,
            not null when metadataName == MetadataName.ReasonPhrase.Name => Refusal.Reason,
            not null when metadataName == MetadataName.RetryAfter.Name => Refusal.RetryAfter,
            _ => null,
        };
        return metadata is not null;
    }

    /// <summary>Says what the call really cost. Only the first settlement counts. On a rate it may come after disposal.</summary>
    public void Settle(int actual)
    {
        ArgumentOutOfRangeException.ThrowIfNegative(actual);
        Native.Settle(_receipt?.Handle ?? Permit, (uint)actual);
        GC.KeepAlive(this);
    }

    /// <summary>
    /// Says what the vendor made of the call, before disposal. Only the first outcome counts. After a failure or a timeout
    /// the permit lingers, so that the vendor notices first.
    /// </summary>
    /// <param name="outcome">By default a call counts as Ok.</param>
    /// <param name="retryAfter">The wait that a vendor which pushed back asked for.</param>
    public void Record(FleetcapOutcome outcome, TimeSpan retryAfter = default)
    {
        var word = outcome switch
        {
            FleetcapOutcome.Ok => "ok",
            FleetcapOutcome.PushedBack => "pushed_back",
            FleetcapOutcome.Failed => "failed",
            FleetcapOutcome.TimedOut => "timed_out",
            _ => throw new ArgumentOutOfRangeException(nameof(outcome)),
        };
        if (Native.Record(Permit, word, retryAfter.TotalSeconds) is var status and not Status.BadHandle)
        {
            status.Checked();
        }
        _hasFailed |= outcome is FleetcapOutcome.Failed or FleetcapOutcome.TimedOut;
    }

    /// <summary>Only the first call has an effect.</summary>
    internal void End(Ending ending)
    {
        if (Interlocked.Exchange(ref _held, null) is not { } held)
        {
            return;
        }
        if (_lost is not null)
        {
            lock (_lost)
            {
                ending = _lost.IsCancellationRequested ? Ending.LeaseLost : ending;
            }
        }
        if (held.Release(ending) is not 0 and var receipt)
        {
            _receipt = new(receipt);
        }
    }

    /// <inheritdoc/>
    protected override void Dispose(bool disposing)
    {
        End(_caller.IsCancellationRequested ? Ending.Cancelled : _hasFailed ? Ending.Broken : Ending.Completed);
        base.Dispose(disposing);
    }

    private CancellationTokenSource WatchLoss()
    {
        var lost = new CancellationTokenSource();
        // End takes this lock too, so the holder is still this lease's while the wait is put in it.
        lock (lost)
        {
            if (Interlocked.CompareExchange(ref _lost, lost, null) is { } other)
            {
                return other;
            }
            if (_held is not { } held)
            {
                return lost;
            }
            var token = Dispatcher.NewToken();
            if (Native.WaitForLoss(held.Handle, Dispatcher.Queue, token, out var task) == Status.Pending)
            {
                held.Loss = new(task, token, (_, _) => Canceller.Cancel(lost));
            }
            else
            {
                Canceller.Cancel(lost);
            }
            return lost;
        }
    }
}
