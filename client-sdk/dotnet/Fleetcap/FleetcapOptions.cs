using Fleetcap.Interop;

namespace Fleetcap;

/// <summary>Settings for a <see cref="FleetcapClient"/>. The servers and credentials default to the FLEETCAP_ variables.</summary>
public sealed class FleetcapOptions
{
    /// <summary>HOST:PORT, or several with commas between them.</summary>
    public string? Servers { get; set; }

    /// <summary>What operators see this pod called. By default the host's name.</summary>
    public string? Name { get; set; }

    /// <summary>A bearer token to show.</summary>
    public string? Token { get; set; }

    /// <summary>A file whose first line is the token. It is read again for each connection.</summary>
    public string? TokenFile { get; set; }

    /// <summary>Turns TLS on, and trusts the roots in this PEM file.</summary>
    public string? TlsCa { get; set; }

    /// <summary>A PEM file with a client certificate.</summary>
    public string? TlsCert { get; set; }

    /// <summary>A PEM file with that certificate's key.</summary>
    public string? TlsKey { get; set; }

    /// <summary>The name to expect in the nodes' certificates, if that is not the host which is dialled.</summary>
    public string? TlsServerName { get; set; }

    /// <summary>How long a cancelled call keeps its permit, so that the other side notices first. By default 100 ms.</summary>
    public TimeSpan? CancelLinger { get; set; }

    /// <summary>A permit that is held this long is logged as a likely leak. By default two minutes.</summary>
    public TimeSpan? LongHold { get; set; }

    /// <summary>By limit: a cap for this pod alone.</summary>
    public IDictionary<string, int> LocalCaps { get; } = new Dictionary<string, int>();

    /// <summary>By limit: how many calls this pod runs with no valid lease. The vendor can then see more than the cap.</summary>
    public IDictionary<string, int> OutageCaps { get; } = new Dictionary<string, int>();

    /// <summary>The client has no control plane, and its only limits are its <see cref="LocalCaps"/>. It suits tests.</summary>
    public bool IsLocal { get; set; }

    internal Pairs ToPairs() => new([
        ("servers", Servers), ("name", Name), ("token", Token), ("token_file", TokenFile),
        ("tls_ca", TlsCa), ("tls_cert", TlsCert), ("tls_key", TlsKey), ("tls_server_name", TlsServerName),
        ("cancel_linger", CancelLinger), ("long_hold", LongHold), ("local", IsLocal),
        .. LocalCaps.Select(cap => ($"local_cap.{cap.Key}", (object?)cap.Value)),
        .. OutageCaps.Select(cap => ($"outage_cap.{cap.Key}", (object?)cap.Value)),
    ]);
}
