using System.Diagnostics.Metrics;
using System.Threading.RateLimiting;
using Fleetcap.Interop;
using Microsoft.Extensions.Logging;

namespace Fleetcap;

/// <summary>
/// A process's connection to the control plane. Make one, and share it. It connects in the background, and a normal exit
/// hands its permits back.
/// </summary>
public sealed class FleetcapClient : IDisposable
{
    private readonly NativeObject _client;
    private readonly ILogger? _logger;
    private readonly ClientMetrics _metrics;
    private int _disposals;

    /// <summary>Starts a client for HOST:PORT, or for several with commas between them.</summary>
    public FleetcapClient(string servers) : this(new FleetcapOptions { Servers = servers })
    {
    }

    /// <summary>Starts a client. Its logger and its meter are both called Fleetcap.</summary>
    /// <exception cref="ArgumentException">A setting is wrong. An unreachable control plane is no such error.</exception>
    public unsafe FleetcapClient(FleetcapOptions? options = null, ILoggerFactory? loggers = null, IMeterFactory? meters = null)
    {
        // It must be running before there is anything to log.
        _ = Dispatcher.Queue;
        using var settings = (options ?? new()).ToPairs();
        Native.NewClient(settings.First, settings.Count, out var client).Checked();
        _client = new(client);
        _metrics = new(this, meters);
        if ((_logger = loggers?.CreateLogger("Fleetcap")) is not null)
        {
            Logs.Add(_logger);
        }
    }

    /// <summary>Whether no call waits for a first lease any more. It stays true in an outage, so it suits a readiness probe.</summary>
    public bool IsStarted => _client.Number("is_started") != 0;

    /// <summary>Whether every limit in use admits calls now. In a readiness probe, an outage would fail every pod at once.</summary>
    public bool IsReady => _client.Number("is_ready") != 0;

    /// <summary>Makes a handle on a limit. All of a client's handles on one limit share its permits.</summary>
    public FleetcapLimiter CreateLimiter(string limit, FleetcapLimiterOptions? options = null) =>
        new(NewBulkhead(limit, options, key: null), limit);

    /// <summary>Makes a handle on a limit whose calls each have a key: a tenant, or none if that is null or empty.</summary>
    public PartitionedRateLimiter<TResource> CreatePartitionedLimiter<TResource>(
        string limit, Func<TResource, string?> keyOf, FleetcapLimiterOptions? options = null)
    {
        ArgumentNullException.ThrowIfNull(keyOf);
        return new KeyedLimiter<TResource>(CreateLimiter(limit, options), keyOf, key => new(NewBulkhead(limit, options, key), limit));
    }

    /// <summary>The client's metrics, in Prometheus's text format.</summary>
    public string GetMetrics() => _client.Text("metrics");

    /// <summary>Stops admitting calls, waits for every lease to be disposed, and hands the permits back.</summary>
    /// <param name="cancellationToken">It only stops the waiting.</param>
    public async Task ShutdownAsync(CancellationToken cancellationToken = default)
    {
        var token = Dispatcher.NewToken();
        var status = Native.ShutDown(_client.Handle, Dispatcher.Queue, token, out var result);
        await NativeWait.AnswerAsync(status, result, token, cancellationToken).ConfigureAwait(false);
        GC.KeepAlive(this);
    }

    /// <summary>Stops admitting calls, and does the rest of <see cref="ShutdownAsync"/> in the background.</summary>
    public void Dispose()
    {
        if (Interlocked.Increment(ref _disposals) > 1)
        {
            return;
        }
        _ = ShutdownAsync(new CancellationToken(canceled: true));
        _metrics.Dispose();
        _client.Dispose();
        if (_logger is not null)
        {
            Logs.Remove(_logger);
        }
    }

    internal unsafe NativeObject NewBulkhead(string limit, FleetcapLimiterOptions? options, string? key)
    {
        ArgumentNullException.ThrowIfNull(limit);
        using var settings = (options ?? new()).ToPairs(key);
        Native.NewBulkhead(_client.Handle, Pairs.Whole("The limit", limit), settings.First, settings.Count, out var bulkhead).Checked();
        GC.KeepAlive(this);
        return new(bulkhead);
    }
}
