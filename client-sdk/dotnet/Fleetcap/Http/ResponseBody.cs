using Fleetcap.Interop;

namespace Fleetcap;

/// <summary>What is left of a call once its response has begun. It ends the lease when the connection is done with the call.</summary>
[System.Diagnostics.CodeAnalysis.SuppressMessage("Design", "CA1001", Justification = "Its token source has no timer to free.")]
internal sealed class ResponseBody
{
    /// <summary>Past this, a vendor that sends as fast as it is read is left to the inner handler.</summary>
    private const int MaxDiscarded = 16 << 20;

    /// <summary>How long SocketsHttpHandler reads a disposed response by default, to use its connection again.</summary>
    private static readonly TimeSpan _drainTime = TimeSpan.FromSeconds(2);

    private readonly HttpResponseMessage _response;
    private readonly FleetcapLease _lease;
    private readonly CancellationTokenSource _stop = new();
    private readonly SemaphoreSlim _turn = new(1);
    private bool _isWhole;
    private bool _wasInterrupted;

    public ResponseBody(HttpResponseMessage response, Stream stream, FleetcapLease lease)
    {
        (_response, Stream, _lease) = (response, stream, lease);
        // This also keeps the lease from being collected while the connection is open.
        lease.Lost.UnsafeRegister(_ => Close(), null);
    }

    public Stream Stream { get; }

    public async ValueTask<int> ReadAsync(Memory<byte> buffer, CancellationToken caller)
    {
        await _turn.WaitAsync(caller).ConfigureAwait(false);
        try
        {
            _lease.Lost.ThrowIfCancellationRequested();
            using var either = CancellationTokenSource.CreateLinkedTokenSource(caller, _stop.Token);
            var count = _isWhole ? 0 : await Stream.ReadAsync(buffer, either.Token).ConfigureAwait(false);
            if (count == 0 && !buffer.IsEmpty)
            {
                _isWhole = true;
                _lease.End(Ending.Completed);
            }
            return count;
        }
        catch (Exception error) when (_lease.Lost.IsCancellationRequested)
        {
            throw new IOException(FleetcapHandler.LeaseLost, error);
        }
        catch (OperationCanceledException)
        {
            // A stream that this has closed may then look as if it had ended.
            _wasInterrupted = true;
            throw;
        }
        catch (IOException)
        {
            _lease.End(Ending.Broken);
            throw;
        }
        finally
        {
            _turn.Release();
        }
    }

    /// <summary>It never blocks. If the rest of the body has already come, the permit is free when it returns.</summary>
    public void Close() => _ = CloseAsync();

    private async Task CloseAsync()
    {
        _stop.Cancel();
        await _turn.WaitAsync().ConfigureAwait(false);
        try
        {
            _isWhole = _isWhole || await ReadToEndOrHangUpAsync().ConfigureAwait(false);
            if (!_isWhole)
            {
                _response.Dispose();
                await Task.Delay(_drainTime).ConfigureAwait(false);
            }
        }
        catch (Exception)
        {
            // The connection is closed, which is all that was wanted.
        }
        finally
        {
            _turn.Release();
            _response.Dispose();
            _lease.End(_isWhole && !_wasInterrupted ? Ending.Completed : Ending.Cancelled);
        }
    }

    /// <summary>Disposing would not end the call at once, but cancelling a read does, and throws. False if it gave up.</summary>
    private async ValueTask<bool> ReadToEndOrHangUpAsync()
    {
        using var hangUp = new CancellationTokenSource();
        var (buffer, discarded) = (new byte[16 << 10], 0);
        while (discarded < MaxDiscarded)
        {
            var reading = Stream.ReadAsync(buffer, hangUp.Token);
            if (!reading.IsCompleted)
            {
                hangUp.Cancel();
            }
            var count = await reading.ConfigureAwait(false);
            if (count == 0)
            {
                return true;
            }
            discarded += count;
        }
        return false;
    }
}
