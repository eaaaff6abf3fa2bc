using System.Net;

namespace Fleetcap;

/// <summary>A response's content that holds a permit. StreamContent would hide the stream in one that cannot be written.</summary>
internal sealed class PermitContent(PermitStream body) : HttpContent
{
    private bool _isTaken;

    protected override Task SerializeToStreamAsync(Stream stream, TransportContext? context) =>
        SerializeToStreamAsync(stream, context, default);

    protected override async Task SerializeToStreamAsync(Stream stream, TransportContext? context, CancellationToken cancellationToken)
    {
        await using (Take().ConfigureAwait(false))
        {
            await body.CopyToAsync(stream, cancellationToken).ConfigureAwait(false);
        }
    }

    protected override void SerializeToStream(Stream stream, TransportContext? context, CancellationToken cancellationToken) =>
        SerializeToStreamAsync(stream, context, cancellationToken).GetAwaiter().GetResult();

    protected override Task<Stream> CreateContentReadStreamAsync() => Task.FromResult<Stream>(Take());

    protected override Stream CreateContentReadStream(CancellationToken cancellationToken) => Take();

    protected override bool TryComputeLength(out long length)
    {
        length = 0;
        return false;
    }

    protected override void Dispose(bool disposing)
    {
        body.Dispose();
        base.Dispose(disposing);
    }

    /// <summary>A second reader would take what the first had left for the whole body.</summary>
    private PermitStream Take() =>
        Interlocked.Exchange(ref _isTaken, true) ? throw new InvalidOperationException("The response's content has been read already.") : body;
}
