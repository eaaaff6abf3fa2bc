namespace Fleetcap;

/// <summary>The caller's end of a <see cref="ResponseBody"/>. Collecting it closes that.</summary>
internal sealed class PermitStream(ResponseBody body, Action atEnd) : Stream
{
    ~PermitStream() => ThreadPool.UnsafeQueueUserWorkItem(body => body.Close(), body, preferLocal: false);

    public override bool CanRead => true;

    public override bool CanSeek => false;

    /// <summary>An upgraded connection can.</summary>
    public override bool CanWrite => body.Stream.CanWrite;

    public override long Length => throw new NotSupportedException();

    public override long Position { get => throw new NotSupportedException(); set => throw new NotSupportedException(); }

    public override async ValueTask<int> ReadAsync(Memory<byte> buffer, CancellationToken cancellationToken = default)
    {
        var count = await body.ReadAsync(buffer, cancellationToken).ConfigureAwait(false);
        if (count == 0)
        {
            atEnd();
        }
        GC.KeepAlive(this);
        return count;
    }

    public override Task<int> ReadAsync(byte[] buffer, int offset, int count, CancellationToken cancellationToken) =>
        ReadAsync(buffer.AsMemory(offset, count), cancellationToken).AsTask();

    /// <summary>Only an asynchronous read can be cancelled when the lease is lost.</summary>
    public override int Read(byte[] buffer, int offset, int count) => ReadAsync(buffer, offset, count, default).GetAwaiter().GetResult();

    public override ValueTask WriteAsync(ReadOnlyMemory<byte> buffer, CancellationToken cancellationToken = default) =>
        body.Stream.WriteAsync(buffer, cancellationToken);

    public override void Write(byte[] buffer, int offset, int count) => body.Stream.Write(buffer, offset, count);

    public override void Flush() => body.Stream.Flush();

    public override long Seek(long offset, SeekOrigin origin) => throw new NotSupportedException();

    public override void SetLength(long value) => throw new NotSupportedException();

    protected override void Dispose(bool disposing)
    {
        body.Close();
        base.Dispose(disposing);
    }
}
