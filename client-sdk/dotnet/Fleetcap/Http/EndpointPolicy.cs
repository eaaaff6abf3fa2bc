using System.Threading.RateLimiting;
using Microsoft.AspNetCore.Http;
using Microsoft.AspNetCore.RateLimiting;
using Microsoft.Extensions.DependencyInjection;

namespace Fleetcap;

/// <summary>Caps an endpoint's requests across the fleet, and answers refusals as the sidecar does.</summary>
internal sealed class EndpointPolicy(string limit, FleetcapLimiterOptions options, Func<HttpContext, string?>? keyOf)
    : IRateLimiterPolicy<string>
{
    public Func<OnRejectedContext, CancellationToken, ValueTask> OnRejected => AnswerAsync;

    public RateLimitPartition<string> GetPartition(HttpContext httpContext)
    {
        var client = httpContext.RequestServices.GetRequiredService<FleetcapClient>();
        return RateLimitPartition.Get(
            keyOf?.Invoke(httpContext) ?? options.Key ?? "",
            key => new FleetcapLimiter(client.NewBulkhead(limit, options, key), limit) { MissesQuietly = true });
    }

    private static async ValueTask AnswerAsync(OnRejectedContext context, CancellationToken cancellationToken)
    {
        if (context.Lease is not FleetcapLease { Refusal: { } refusal })
        {
            return;
        }
        var response = context.HttpContext.Response;
        (response.StatusCode, var headers, var body) = refusal.ToReply();
        foreach (var (name, value) in headers)
        {
            response.Headers[name] = value;
        }
        await response.WriteAsync(body, cancellationToken).ConfigureAwait(false);
    }
}
