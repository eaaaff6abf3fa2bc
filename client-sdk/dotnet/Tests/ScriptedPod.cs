using System.Net;
using System.Net.Sockets;
using System.Text;
using System.Text.Json.Nodes;

namespace Tests;

/// <summary>A pod that makes the calls which a test asks for, as tests/src/real/scripted.rs describes.</summary>
public sealed class ScriptedPod
{
    private readonly JsonNode _options;
    private readonly FleetcapClient _client;

    public ScriptedPod(string json)
    {
        _options = JsonNode.Parse(json)!;
        var options = new FleetcapOptions
        {
            Servers = (string?)_options["servers"],
            Name = (string?)_options["name"],
            TokenFile = (string?)_options["token_file"],
            TlsCa = (string?)_options["tls_ca"],
            TlsServerName = (string?)_options["tls_server_name"],
        };
        if ((int?)_options["outage_cap"] is { } cap)
        {
            options.OutageCaps["vendor"] = cap;
        }
        _client = new(options);
    }

    public void Run()
    {
        var (input, cancellers) = (new StreamReader(Console.OpenStandardInput()), new Dictionary<int, CancellationTokenSource>());
        while (input.ReadLine() is { } line && JsonNode.Parse(line) is { } order)
        {
            var id = (int)order["id"]!;
            if (order["cancel"] is not null)
            {
                cancellers[id].Cancel();
                continue;
            }
            ObeyAsync(order, (cancellers[id] = new()).Token).ContinueWith(answered =>
            {
                var answer = answered.IsCompletedSuccessfully ? answered.Result : Ended(answered.Exception?.ToString() ?? "cancelled");
                answer["id"] = id;
                Console.WriteLine(answer.ToJsonString());
            });
        }
        if (_options["environment_exit"] is not null)
        {
            Task.Run(() => Environment.Exit(0)).Wait();
        }
    }

    private static JsonObject Ended(string word) => new() { ["ended"] = word };

    private static TimeSpan? Seconds(JsonNode? number) => number is null ? null : TimeSpan.FromSeconds((double)number);

    private async Task<JsonObject> ObeyAsync(JsonNode order, CancellationToken cancel)
    {
        var answer = order["metrics"] is null ? await CallAsync(order, cancel) : new() { ["metrics"] = _client.GetMetrics() };
        while (order["repeat"] is not null)
        {
            await Task.Delay((string?)answer["ended"] == "ok" ? 0 : 50, cancel);
            answer = await CallAsync(order, cancel);
        }
        if (order["leak"] is not null)
        {
            _ = Eventually(() => Collect() && _client.Metric("calls_total", "cancelled") > 1);
        }
        return answer;
    }

    private async Task<JsonObject> CallAsync(JsonNode order, CancellationToken cancel)
    {
        var options = new FleetcapLimiterOptions
        {
            Class = (string?)order["class"],
            QueueLimit = (int?)order["queue_limit"],
            MaxWait = Seconds(order["max_wait"]),
        };
        using var limiter = _client.CreatePartitionedLimiter<JsonNode>((string?)order["limit"] ?? "vendor", it => (string?)it["key"], options);
        var cost = (int?)order["cost"] ?? 1;
        var lease = (FleetcapLease)await limiter.AcquireAsync(order, cost, cancel);
        if (lease.Refusal is { } refusal)
        {
            lease.TryGetMetadata(MetadataName.ReasonPhrase, out var reason);
            var wait = lease.TryGetMetadata(MetadataName.RetryAfter, out var time) ? time.TotalSeconds : (double?)null;
            return new() { ["ended"] = reason, ["limit"] = refusal.Limit, ["cap"] = refusal.Cap, ["retry_after"] = wait };
        }
        if (order["leak"] is not null)
        {
            return Ended("ok");
        }
        using (lease)
        {
            lease.TryGetMetadata(FleetcapLease.LostMetadata, out var lost);
            try
            {
                using var either = CancellationTokenSource.CreateLinkedTokenSource(cancel, lost);
                using var socket = new Socket(SocketType.Stream, ProtocolType.Tcp);
                await socket.ConnectAsync(IPEndPoint.Parse((string)_options["vendor"]!), either.Token);
                await socket.SendAsync(Encoding.UTF8.GetBytes($"{order["ms"]}*{cost} {_options["name"]} {order["key"]}\n"), either.Token);
                await socket.ReceiveAsync(new byte[1], either.Token);
            }
            catch (OperationCanceledException) when (lost.IsCancellationRequested)
            {
                return Ended("lease_lost");
            }
            if (Seconds(order["pushed_back"]) is { } pause)
            {
                lease.Record(FleetcapOutcome.PushedBack, pause);
            }
        }
        if ((int?)order["settle"] is { } actual)
        {
            lease.Settle(actual);
        }
        return Ended("ok");
    }
}
