namespace Tests;

/// <summary>
/// A Kestrel server that counts for itself. A call lasts until it is answered, or its caller hangs up. /ms/N answers after
/// so long, with the status and headers in its query. /held answers, and /stream ends its body, once it is opened.
/// </summary>
public sealed class Vendor : IAsyncDisposable
{
    private readonly TaskCompletionSource _open = new(TaskCreationOptions.RunContinuationsAsynchronously);
    private readonly WebApplication _app;

    private Vendor(WebApplication app) => _app = app;

    public int InFlight { get; private set; }

    public int Peak { get; private set; }

    public int Calls { get; private set; }

    public string Url => _app.Urls.Single();

    public static async Task<Vendor> StartAsync(Action<IServiceCollection>? add = null, Action<WebApplication, RouteHandlerBuilder>? use = null)
    {
        var builder = WebApplication.CreateSlimBuilder(["--urls=http://127.0.0.1:0"]);
        builder.Logging.ClearProviders();
        add?.Invoke(builder.Services);
        var vendor = new Vendor(builder.Build());
        var route = vendor._app.Map("/{kind}/{ms=0}", vendor.AnswerAsync);
        use?.Invoke(vendor._app, route);
        await vendor._app.StartAsync();
        return vendor;
    }

    public void Open() => _open.TrySetResult();

    public ValueTask DisposeAsync()
    {
        Open();
        return _app.DisposeAsync();
    }

    private async Task AnswerAsync(HttpContext context, string kind, int ms)
    {
        var opened = _open.Task.WaitAsync(context.RequestAborted);
        Count(1);
        try
        {
            await (kind == "held" ? opened : Task.Delay(ms));
            context.Response.StatusCode = int.Parse(context.Request.Query["status"].FirstOrDefault() ?? "200");
            foreach (var (name, value) in context.Request.Query.Where(pair => pair.Key != "tenant"))
            {
                context.Response.Headers[name] = value;
            }
            await context.Response.WriteAsync("first " + new string('x', int.Parse(context.Request.Query["more"].FirstOrDefault() ?? "0")));
            await (kind == "stream" ? opened : Task.CompletedTask);
        }
        finally
        {
            Count(-1);
        }
        await context.Response.WriteAsync("last");
        if (context.Response.SupportsTrailers())
        {
            context.Response.AppendTrailer("checksum", "1");
        }
    }

    private void Count(int change)
    {
        lock (_open)
        {
            InFlight += change;
            (Peak, Calls) = (Math.Max(Peak, InFlight), Calls + Math.Max(change, 0));
        }
    }
}
