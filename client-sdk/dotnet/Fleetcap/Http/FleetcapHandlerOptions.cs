namespace Fleetcap;

/// <summary>Settings for a <see cref="FleetcapHandler"/>.</summary>
public sealed class FleetcapHandlerOptions : FleetcapLimiterOptions
{
    /// <summary>Gives a request's tenant.</summary>
    public Func<HttpRequestMessage, string?>? KeyOf { get; set; }

    /// <summary>Gives a request's cost, or an estimate of it. By default 1.</summary>
    public Func<HttpRequestMessage, int>? CostOf { get; set; }

    /// <summary>The statuses with which the vendor pushes back. By default 429 and 503.</summary>
    public IEnumerable<int>? PushbackStatuses { get; set; }

    /// <summary>The response header that holds what a call really cost. Give it only if the vendor refunds estimates.</summary>
    public string? SettleHeader { get; set; }
}
