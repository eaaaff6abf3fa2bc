using System.Collections.Concurrent;
using System.Diagnostics.Metrics;
using System.Net;

namespace Tests;

/// <summary>Dependency injection, and ASP.NET Core's own middleware.</summary>
public static class HostingTests
{
    public static async Task TheMiddlewareTakesThePolicyAndThePartitionedLimiter()
    {
        static string? Tenant(HttpContext context) => context.Request.Query["tenant"];
        foreach (var isGlobal in new[] { false, true })
        {
            using var node = await Node.StartAsync("--max-concurrent 5 --per-key-max 1");
            using var client = new FleetcapClient(node.Address);
            var options = new FleetcapLimiterOptions { BorrowWait = Patience };
            await using var server = await Vendor.StartAsync(
                services => services.AddSingleton(client).AddRateLimiter(policies =>
                {
                    policies.AddFleetcapPolicy("vendor", options, Tenant);
                    policies.GlobalLimiter = isGlobal ? client.CreatePartitionedLimiter<HttpContext>("vendor", Tenant, options) : null;
                }),
                (app, route) => _ = (app.UseRateLimiter(), isGlobal ? route : route.RequireRateLimiting("vendor")));
            using var http = new HttpClient { BaseAddress = new(server.Url) };
            var held = Task.WhenAll(http.GetStringAsync("held?tenant=a"), http.GetStringAsync("held?tenant=a%00b"));
            await Eventually(() => server.InFlight == 2);

            var refusal = await http.GetAsync("ms/0?tenant=a");
            var cap = refusal.Headers.TryGetValues("Fleetcap-Cap", out var caps) ? caps.Single() : null;
            Equal((refusal.StatusCode, cap), isGlobal ? (HttpStatusCode.ServiceUnavailable, null) : (HttpStatusCode.TooManyRequests, "key"));
            server.Open();
            await held;
            await Eventually(() => client.Metric("in_flight") == 0);
            Equal((server.Calls, client.Metric("admitted_total")), (2, 2));
            // A partitioned limiter cannot tell the middleware's attempts from real ones.
            Equal(client.Metric("rejected_total"), isGlobal ? 4 : 1);
        }
    }

    public static async Task ThePolicyChargesTheAppsOwnGlobalLimiterOnceForARequestThatFindsAPermit()
    {
        using var client = Local(100);
        var window = new FixedWindowRateLimiterOptions { PermitLimit = 10, Window = TimeSpan.FromHours(1) };
        await using var server = await Vendor.StartAsync(
            services => services.AddSingleton(client).AddRateLimiter(policies => policies.AddFleetcapPolicy("vendor").GlobalLimiter =
                PartitionedRateLimiter.Create<HttpContext, int>(_ => RateLimitPartition.GetFixedWindowLimiter(0, _ => window))),
            (app, route) => _ = (app.UseRateLimiter(), route.RequireRateLimiting("vendor")));
        using var http = new HttpClient();
        await Task.WhenAll(Enumerable.Range(0, 12).Select(_ => http.GetAsync($"{server.Url}/ms/0")));
        Equal(server.Calls, 10);
    }

    public static async Task TheContainerGivesTheClientItsOptionsALoggerAndAMeter()
    {
        await using var vendor = await Vendor.StartAsync();
        var settings = new Dictionary<string, string?> { ["IsLocal"] = "true", ["LocalCaps:vendor"] = "7" };
        var (services, logs) = (new ServiceCollection(), new Logs());
        services.AddFleetcap().Bind(new ConfigurationBuilder().AddInMemoryCollection(settings).Build());
        services.AddLogging(logging => logging.AddProvider(logs)).AddHttpClient("fraud").AddFleetcapHandler("vendor");
        await using var provider = services.BuildServiceProvider();
        Equal(await provider.GetRequiredService<IHttpClientFactory>().CreateClient("fraud").GetStringAsync($"{vendor.Url}/ms/0"), "first last");

        provider.GetRequiredService<FleetcapClient>().CreateLimiter("two\nlines {0}");
        await Eventually(() => logs.Any(line => line.StartsWith("Error not a limit's name") && !line.Contains('\n')));

        var (seen, meters) = (new List<string>(), provider.GetRequiredService<IMeterFactory>());
        using var listener = new MeterListener();
        listener.InstrumentPublished = (instrument, _) =>
        {
            if (instrument.Meter.Name == "Fleetcap" && instrument.Meter.Scope == meters)
            {
                listener.EnableMeasurementEvents(instrument);
            }
        };
        listener.SetMeasurementEventCallback<double>((instrument, value, tags, _) => seen.Add($"{instrument.Name}{string.Concat(tags.ToArray().AsEnumerable())} {value}"));
        listener.Start();
        listener.RecordObservableInstruments();
        True(seen.Contains("fleetcap.permits[limit, vendor] 7") && seen.Contains("fleetcap.calls[limit, vendor][outcome, completed] 1"), string.Join('\n', seen));
    }

    private sealed class Logs : ConcurrentQueue<string>, ILoggerProvider, ILogger
    {
        public ILogger CreateLogger(string categoryName) => this;

        public IDisposable? BeginScope<TState>(TState state) where TState : notnull => null;

        public bool IsEnabled(LogLevel logLevel) => true;

        public void Log<TState>(LogLevel logLevel, EventId eventId, TState state, Exception? exception, Func<TState, Exception?, string> formatter) =>
            Enqueue($"{logLevel} {formatter(state, exception)}");

        public void Dispose()
        {
        }
    }
}
