using Fleetcap.Interop;

namespace Fleetcap;

/// <summary>Why a call was refused, and so never made.</summary>
public sealed class FleetcapRefusal
{
    private readonly NativeObject? _native;
    private readonly string _message;

    internal FleetcapRefusal(NativeObject native)
    {
        (_native, _message, Reason, Limit) = (native, native.Text("message"), native.Text("reason"), native.Text("limit"));
        Cap = native.Text("cap") is { Length: > 0 } cap ? cap : null;
        RetryAfter = native.Number("retry_after") is >= 0 and var seconds ? TimeSpan.FromSeconds(seconds) : null;
    }

    /// <summary>For a call that native code was not asked about.</summary>
    internal FleetcapRefusal(string limit, string reason, string message) => (Limit, Reason, _message) = (limit, reason, message);

    /// <summary>The word used in metrics, such as full or no_lease. Later releases may add some.</summary>
    public string Reason { get; }

    /// <summary>The limit that refused: the limiter's own, or one of its links.</summary>
    public string Limit { get; }

    /// <summary>Which cap the call met, if it met one: limit, class, key or pod.</summary>
    public string? Cap { get; }

    /// <summary>For a pause or a rate: how soon there should be room.</summary>
    public TimeSpan? RetryAfter { get; }

    /// <summary>One sentence, for people.</summary>
    public override string ToString() => _message;

    /// <summary>The HTTP answer that the sidecar would give.</summary>
    internal (int Status, IEnumerable<(string Name, string Value)> Headers, string Body) ToReply()
    {
        if (_native is null)
        {
            return (503, [("fleetcap-rejected", Reason)], "");
        }
        var lines = _native.Text("http_headers").Split('\n', StringSplitOptions.RemoveEmptyEntries);
        var headers = lines.Select(line => line.Split(": ", 2)).Select(parts => (parts[0], parts[1]));
        return ((int)_native.Number("http_status"), headers, _native.Text("http_body"));
    }
}
