using System.Net;
using System.Runtime.CompilerServices;
using Microsoft.AspNetCore.Server.Kestrel.Core;

namespace Tests;

/// <summary>HttpClient, against a vendor that counts.</summary>
public static class HandlerTests
{
    private const HttpCompletionOption Head = HttpCompletionOption.ResponseHeadersRead;

    public static async Task CallsKeepToTheCapWhenSomeAreCancelled()
    {
        await using var vendor = await Vendor.StartAsync();
        using var client = Local(3, TimeSpan.FromMilliseconds(500));
        using var http = Http(client, vendor, new() { MaxWait = Patience });
        using var cancel = new CancellationTokenSource();
        var held = Task.WhenAll(new[] { "held", "stream", "stream", "held" }.Select(path => http.GetStringAsync(path, cancel.Token)));
        var calls = Task.WhenAll(Enumerable.Range(0, 30).Select(_ => http.GetStringAsync("ms/10")));
        await Eventually(() => vendor.InFlight == 3);
        cancel.Cancel();
        await Throws<OperationCanceledException>(() => held);
        True((await calls).All(text => text == "first last"));
        Equal((http.Send(new(HttpMethod.Get, "ms/0")).StatusCode, vendor.Peak), (HttpStatusCode.OK, 3));
        await Eventually(() => client.Metric("in_flight") == 0);
    }

    public static async Task ThePermitIsHeldUntilTheBodyEndsAndARefusalIsAResponse()
    {
        await using var vendor = await Vendor.StartAsync();
        using var client = Local(1, TimeSpan.FromHours(1));
        using var http = Http(client, vendor);
        var streaming = await http.GetAsync("stream?content-language=de", Head);
        var refusal = await http.GetAsync("ms/0");
        Equal((refusal.StatusCode, refusal.Headers.GetValues("Fleetcap-Rejected").Single()), (HttpStatusCode.TooManyRequests, "full"));
        Equal((refusal.Content.Headers.ContentType?.MediaType, refusal.GetFleetcapLease()?.Refusal?.Cap), ("application/problem+json", "pod"));
        vendor.Open();
        Equal((await streaming.Content.ReadAsStringAsync(), streaming.Content.Headers.ContentLanguage.Single()), ("first last", "de"));
        Equal(client.Metric("in_flight"), 0);
        await http.SendAsync(new(HttpMethod.Head, "ms/0"));
        Equal((client.Metric("in_flight"), vendor.Calls), (0, 2));

        var partlyRead = await http.GetAsync("ms/0", Head);
        await (await partlyRead.Content.ReadAsStreamAsync()).ReadExactlyAsync(new byte[2]);
        await Throws<InvalidOperationException>(partlyRead.Content.ReadAsStringAsync, "read already");
    }

    public static async Task AResponseThatIsNeverReadIsHungUpAndGivesOnePermitBack()
    {
        await using var vendor = await Vendor.StartAsync();
        using var client = Local(2);
        using var http = Http(client, vendor);
        using (await http.GetAsync("stream?more=3000000", Head))
        {
            // Megabytes are then there to be read at once.
            await Task.Delay(300);
        }
        await Forget(http);
        await Eventually(() => Collect() && (client.Metric("in_flight"), vendor.InFlight) == (0, 0));
        Equal((client.Metric("calls_total"), client.Metric("outcomes_total", "\"ok\"")), (2, 2));

        [MethodImpl(MethodImplOptions.NoInlining)]
        static async Task Forget(HttpClient http) => await http.GetAsync("stream", Head);
    }

    public static async Task ALostLeaseHangsUpAtAnyStage()
    {
        await using var vendor = await Vendor.StartAsync();
        using var node = await Node.StartAsync("--max-concurrent 3 --lease-ttl 3s --grace 0s");
        using var client = new FleetcapClient(node.Address);
        using var http = Http(client, vendor, new() { MaxWait = Patience });
        var (awaitsHead, reading, idle) = (http.GetAsync("held"), http.GetAsync("stream"), await http.GetAsync("stream", Head));
        await Eventually(() => vendor.InFlight == 3);
        var onPool = new TaskCompletionSource<bool>();
        idle.GetFleetcapLease()!.Lost.Register(() => onPool.SetResult(Thread.CurrentThread.IsThreadPoolThread));
        node.Kill();
        Equal(await onPool.Task, false);
        await Eventually(() => (client.Metric("in_flight"), vendor.InFlight) == (0, 0));
        foreach (var call in new Task[] { awaitsHead, reading, idle.Content.ReadAsStringAsync() })
        {
            await Throws<HttpRequestException>(() => call, "lease_lost");
        }
        Equal(client.Metric("calls_total", "lease_lost"), 3);
    }

    public static async Task ARequestChoosesItsCostWhichIsSettledAndRetryAfterPauses()
    {
        await using var vendor = await Vendor.StartAsync();
        using var node = await Node.StartAsync("--max-rate 100/1h --counts cost --on-pushback pause");
        using var client = new FleetcapClient(node.Address);
        var costs = new Queue<int>([100, 90, 80, 1]);
        using var http = Http(client, vendor, new() { MaxWait = Patience, CostOf = _ => costs.Dequeue(), SettleHeader = "Used" });
        await http.GetStringAsync("ms/0?used=10");
        (await http.GetAsync("ms/0")).GetFleetcapLease()!.Settle(10);
        Equal(await (await http.GetAsync("ms/0?status=429&retry-after=200")).Content.ReadAsStringAsync(), "first last");
        var refusal = await http.GetAsync("ms/0");
        True(refusal.GetFleetcapLease()?.Refusal?.Reason == "paused" && refusal.Headers.RetryAfter?.Delta > TimeSpan.FromSeconds(100));
    }

    public static async Task AnHttp2ResponseKeepsItsVersionAndItsTrailers()
    {
        await using var vendor = await Vendor.StartAsync(services =>
            services.Configure<KestrelServerOptions>(server => server.ConfigureEndpointDefaults(it => it.Protocols = HttpProtocols.Http2)));
        using var client = Local(1);
        using var http = Http(client, vendor);
        (http.DefaultRequestVersion, http.DefaultVersionPolicy) = (HttpVersion.Version20, HttpVersionPolicy.RequestVersionExact);
        (await http.GetAsync("stream", Head)).Dispose();
        await Eventually(() => (client.Metric("in_flight"), vendor.InFlight) == (0, 0));
        var response = await http.GetAsync("ms/0");
        Equal((response.Version, response.TrailingHeaders.GetValues("checksum").Single()), (HttpVersion.Version20, "1"));
    }

    /// <summary>Left to itself, the inner handler would keep a disposed response's call open for ever.</summary>
    private static HttpClient Http(FleetcapClient client, Vendor vendor, FleetcapHandlerOptions? options = null)
    {
        var sockets = new SocketsHttpHandler { ResponseDrainTimeout = Timeout.InfiniteTimeSpan };
        return new(new FleetcapHandler(client, "vendor", options) { InnerHandler = sockets }) { BaseAddress = new(vendor.Url) };
    }
}
