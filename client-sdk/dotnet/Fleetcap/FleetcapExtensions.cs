using System.Diagnostics.Metrics;
using Microsoft.AspNetCore.Http;
using Microsoft.AspNetCore.RateLimiting;
using Microsoft.Extensions.DependencyInjection;
using Microsoft.Extensions.DependencyInjection.Extensions;
using Microsoft.Extensions.Logging;
using Microsoft.Extensions.Options;

namespace Fleetcap;

/// <summary>Adds fleetcap to dependency injection, HttpClient and ASP.NET Core.</summary>
public static class FleetcapExtensions
{
    /// <summary>Registers one <see cref="FleetcapClient"/>. Call BindConfiguration on the result to read its options from a section.</summary>
    public static OptionsBuilder<FleetcapOptions> AddFleetcap(this IServiceCollection services, Action<FleetcapOptions>? configure = null)
    {
        services.TryAddSingleton(provider => new FleetcapClient(
            provider.GetRequiredService<IOptions<FleetcapOptions>>().Value,
            provider.GetService<ILoggerFactory>(),
            provider.GetService<IMeterFactory>()));
        return services.AddOptions<FleetcapOptions>().Configure(options => configure?.Invoke(options));
    }

    /// <summary>Adds a <see cref="FleetcapHandler"/>. Add it after any handler that retries, so that each try takes a permit.</summary>
    public static IHttpClientBuilder AddFleetcapHandler(this IHttpClientBuilder builder, string limit, FleetcapHandlerOptions? options = null)
    {
        ArgumentNullException.ThrowIfNull(builder);
        builder.Services.AddFleetcap();
        return builder.AddHttpMessageHandler(provider => new FleetcapHandler(provider.GetRequiredService<FleetcapClient>(), limit, options));
    }

    /// <summary>Adds a policy for RequireRateLimiting, with the limit's name. It needs <see cref="AddFleetcap"/>.</summary>
    public static RateLimiterOptions AddFleetcapPolicy(
        this RateLimiterOptions policies, string limit, FleetcapLimiterOptions? options = null, Func<HttpContext, string?>? keyOf = null)
    {
        ArgumentNullException.ThrowIfNull(policies);
        return policies.AddPolicy(limit, new EndpointPolicy(limit, options ?? new(), keyOf));
    }

    /// <summary>The lease that a <see cref="FleetcapHandler"/> took for this response, to settle its cost or read its refusal.</summary>
    public static FleetcapLease? GetFleetcapLease(this HttpResponseMessage response)
    {
        ArgumentNullException.ThrowIfNull(response);
        return response.RequestMessage?.Options.TryGetValue(FleetcapHandler.LeaseKey, out var lease) == true ? lease : null;
    }
}
