using System.Diagnostics.Metrics;
using System.Globalization;
using System.Text.RegularExpressions;

namespace Fleetcap;

/// <summary>Publishes a client's Prometheus series as instruments: fleetcap_admitted_total becomes fleetcap.admitted.</summary>
internal sealed partial class ClientMetrics : IDisposable
{
    private static readonly string[] _gauges =
        ["permits", "in_flight", "queued", "oldest_wait_seconds", "local_cap", "outage_cap", "unleased_calls", "lease_state"];

    private static readonly string[] _counters =
    [
        "admitted_total", "rejected_total", "would_reject_total", "calls_total", "outcomes_total", "long_holds_total",
        // An instrument cannot be an observed histogram.
        "wait_seconds_sum", "wait_seconds_count", "hold_seconds_sum", "hold_seconds_count",
    ];

    private readonly Meter _meter;
    private volatile FleetcapClient? _client;

    public ClientMetrics(FleetcapClient client, IMeterFactory? meters)
    {
        (_client, _meter) = (client, meters?.Create("Fleetcap") ?? new Meter("Fleetcap"));
        foreach (var name in _gauges)
        {
            _meter.CreateObservableGauge($"fleetcap.{name}", () => Read(name));
        }
        foreach (var name in _counters)
        {
            _meter.CreateObservableCounter($"fleetcap.{name.Replace("_total", "", StringComparison.Ordinal)}", () => Read(name));
        }
    }

    /// <summary>A factory's meter outlives this, and then observes nothing.</summary>
    public void Dispose()
    {
        _client = null;
        _meter.Dispose();
    }

    private IEnumerable<Measurement<double>> Read(string name) =>
        from series in Series().Matches(_client?.GetMetrics() ?? "")
        where series.Groups["name"].Value == name
        let tags = series.Groups["label"].Captures.Zip(
            series.Groups["text"].Captures, (label, text) => KeyValuePair.Create(label.Value, (object?)text.Value))
        select new Measurement<double>(double.Parse(series.Groups["value"].Value, CultureInfo.InvariantCulture), tags);

    /// <summary>Labels hold only names of limits and classes, and fixed words, so nothing in them is escaped.</summary>
    [GeneratedRegex("""^fleetcap_(?<name>\w+)\{((?<label>\w+)="(?<text>[^"]*)",?)*\} (?<value>\S+)$""", RegexOptions.Multiline)]
    private static partial Regex Series();
}
