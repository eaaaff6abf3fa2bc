using System.Net;
using System.Net.Http.Headers;
using System.Text;
using Fleetcap.Interop;

namespace Fleetcap;

/// <summary>
/// Holds a permit for each request, until its response's content has been read or disposed. A refusal becomes a response.
/// If the lease is lost, the request or the next read fails.
/// </summary>
public sealed class FleetcapHandler : DelegatingHandler
{
    internal const string LeaseLost = "the call was cut short (lease_lost): its permit was about to go to another pod";
    internal static readonly HttpRequestOptionsKey<FleetcapLease> LeaseKey = new("Fleetcap.Lease");

    private readonly FleetcapHandlerOptions _options;
    private readonly FleetcapLimiter _limiter;
    private readonly NativeObject _reader;

    /// <summary>Set <see cref="DelegatingHandler.InnerHandler"/> too, unless AddHttpClient does.</summary>
    public unsafe FleetcapHandler(FleetcapClient client, string limit, FleetcapHandlerOptions? options = null)
    {
        ArgumentNullException.ThrowIfNull(client);
        _options = options ?? new();
        var statuses = _options.PushbackStatuses is { } codes ? string.Join(',', codes) : null;
        using var settings = new Pairs(("pushback_statuses", statuses), ("settle_header", _options.SettleHeader));
        Native.NewReader(settings.First, settings.Count, out var reader).Checked();
        (_reader, _limiter) = (new(reader), client.CreateLimiter(limit, options));
    }

    /// <inheritdoc/>
    protected override Task<HttpResponseMessage> SendAsync(HttpRequestMessage request, CancellationToken cancellationToken) =>
        SendUnderPermitAsync(request, base.SendAsync, cancellationToken);

    /// <inheritdoc/>
    protected override HttpResponseMessage Send(HttpRequestMessage request, CancellationToken cancellationToken) =>
        SendUnderPermitAsync(request, (request, cancel) => Task.FromResult(base.Send(request, cancel)), cancellationToken)
            .GetAwaiter().GetResult();

    /// <inheritdoc/>
    protected override void Dispose(bool disposing)
    {
        if (disposing)
        {
            _limiter.Dispose();
            _reader.Dispose();
        }
        base.Dispose(disposing);
    }

    private static HttpResponseMessage ReplyTo(HttpRequestMessage request, FleetcapRefusal refusal)
    {
        var (status, headers, body) = refusal.ToReply();
        var content = new ByteArrayContent(Encoding.UTF8.GetBytes(body));
        var response = new HttpResponseMessage((HttpStatusCode)status) { RequestMessage = request, Content = content };
        foreach (var (name, value) in headers)
        {
            _ = response.Headers.TryAddWithoutValidation(name, value) || content.Headers.TryAddWithoutValidation(name, value);
        }
        return response;
    }

    /// <summary>Nobody need read a body that is empty. After a 101, the connection itself is the body.</summary>
    private static bool IsOver(HttpRequestMessage request, HttpResponseMessage response) =>
        request.Method == HttpMethod.Head
        || response is { StatusCode: HttpStatusCode.NoContent or HttpStatusCode.NotModified }
            or { StatusCode: not HttpStatusCode.SwitchingProtocols, Content.Headers.ContentLength: 0 };

    /// <summary>A copy, since an open connection keeps its own response from being collected.</summary>
    private static HttpResponseMessage Holding(HttpResponseMessage inner, ResponseBody body)
    {
        var outer = new HttpResponseMessage(inner.StatusCode)
        {
            ReasonPhrase = inner.ReasonPhrase,
            RequestMessage = inner.RequestMessage,
            Version = inner.Version,
        };
        outer.Content = new PermitContent(new(body, atEnd: () => Copy(inner.TrailingHeaders, outer.TrailingHeaders)));
        Copy(inner.Headers, outer.Headers);
        Copy(inner.Content.Headers, outer.Content.Headers);
        return outer;

        static void Copy(HttpHeaders from, HttpHeaders to)
        {
            to.Clear();
            foreach (var (name, values) in from.NonValidated)
            {
                to.TryAddWithoutValidation(name, values);
            }
        }
    }

    private async Task<HttpResponseMessage> SendUnderPermitAsync(
        HttpRequestMessage request, Func<HttpRequestMessage, CancellationToken, Task<HttpResponseMessage>> send, CancellationToken caller)
    {
        var (key, cost) = (_options.KeyOf?.Invoke(request), _options.CostOf?.Invoke(request) ?? 1);
        var lease = await _limiter.AcquireLeaseAsync(key, cost, caller).ConfigureAwait(false);
        request.Options.Set(LeaseKey, lease);
        if (lease.Refusal is { } refusal)
        {
            return ReplyTo(request, refusal);
        }
        HttpResponseMessage? response = null;
        try
        {
            using var either = CancellationTokenSource.CreateLinkedTokenSource(caller, lease.Lost);
            response = await send(request, either.Token).ConfigureAwait(false);
            response.RequestMessage ??= request;
            ReadHead(response, lease);
            if (IsOver(request, response))
            {
                lease.End(Ending.Completed);
                return response;
            }
            var stream = await response.Content.ReadAsStreamAsync(either.Token).ConfigureAwait(false);
            return Holding(response, new(response, stream, lease));
        }
        catch (Exception error)
        {
            response?.Dispose();
            lease.End(error is OperationCanceledException ? Ending.Cancelled : Ending.Broken);
            if (lease.Lost.IsCancellationRequested && !caller.IsCancellationRequested)
            {
                throw new HttpRequestException(LeaseLost, error);
            }
            throw;
        }
    }

    private unsafe void ReadHead(HttpResponseMessage response, FleetcapLease lease)
    {
        using var headers = new Pairs(
            from header in response.Headers.NonValidated.Concat(response.Content.Headers.NonValidated)
            from value in header.Value
            where !value.Contains('\0')
            select (header.Key, (object?)value));
        Native.ReadResponse(_reader.Handle, lease.Permit, (ushort)response.StatusCode, headers.First, headers.Count);
    }
}
