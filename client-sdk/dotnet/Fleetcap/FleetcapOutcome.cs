namespace Fleetcap;

/// <summary>What the vendor made of a call. The limit's on_pushback says what the fleet does about it.</summary>
public enum FleetcapOutcome
{
    /// <summary>The vendor took the call, even if its answer was "not found".</summary>
    Ok,

    /// <summary>The vendor turned the call away for want of room.</summary>
    PushedBack,

    /// <summary>The call went wrong in a way that says nothing about the vendor's load.</summary>
    Failed,

    /// <summary>The vendor did not answer in time.</summary>
    TimedOut,
}
