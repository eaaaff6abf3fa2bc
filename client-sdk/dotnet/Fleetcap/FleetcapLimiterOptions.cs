using Fleetcap.Interop;

namespace Fleetcap;

/// <summary>Settings for a <see cref="FleetcapLimiter"/>. By default a call is refused if the limit is full.</summary>
public class FleetcapLimiterOptions
{
    /// <summary>One of the limit's classes.</summary>
    public string? Class { get; set; }

    /// <summary>The tenant of calls that name none.</summary>
    public string? Key { get; set; }

    /// <summary>How many calls of one key may wait when the limit is full. It is 100 if only <see cref="MaxWait"/> is set.</summary>
    public int? QueueLimit { get; set; }

    /// <summary>How long each may wait. It is one second if only <see cref="QueueLimit"/> is set.</summary>
    public TimeSpan? MaxWait { get; set; }

    /// <summary>How long a call with no local permit waits for the leader's answer. By default one second.</summary>
    public TimeSpan? BorrowWait { get; set; }

    internal Pairs ToPairs(string? key) =>
        new(("class", Class), ("key", Pairs.Key(key ?? Key)), ("queue_limit", QueueLimit), ("max_wait", MaxWait), ("borrow_wait", BorrowWait));
}
