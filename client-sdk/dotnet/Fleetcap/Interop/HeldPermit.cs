namespace Fleetcap.Interop;

/// <summary>
/// Gives a permit back if its lease is collected undisposed. Making an object with a finalizer costs more than all the
/// rest of an acquire, so each thread keeps one for its next lease.
/// </summary>
internal sealed class HeldPermit
{
    [ThreadStatic]
    private static HeldPermit? _spare;

    /// <summary>It is cleared once this is due to be finalized. Another finalizer may still dispose its lease.</summary>
    private readonly WeakReference<HeldPermit> _self;

    private HeldPermit() => _self = new(this);

    ~HeldPermit()
    {
        Loss?.Cancel();
        Native.Free(Handle);
    }

    public ulong Handle { get; private set; }

    public NativeWait? Loss { get; set; }

    public static HeldPermit Of(ulong handle)
    {
        var held = _spare ?? new HeldPermit();
        (_spare, held.Handle) = (null, handle);
        return held;
    }

    /// <summary>Call it once. It gives a receipt, or 0.</summary>
    public unsafe ulong Release(Ending ending)
    {
        ulong receipt;
        Native.Release(Handle, ending, &receipt);
        Loss?.Cancel();
        (Handle, Loss) = (0, null);
        if (_self.TryGetTarget(out _))
        {
            _spare = this;
        }
        return receipt;
    }
}
