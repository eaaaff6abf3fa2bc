namespace Fleetcap.Interop;

/// <summary>A native task, until it has given its answer or is cancelled.</summary>
internal sealed class NativeWait
{
    private readonly ulong _token;
    private readonly Action<Status, ulong> _answered;
    private ulong _task;

    /// <summary><paramref name="answered"/> may run on the dispatcher's thread, and must neither block nor throw.</summary>
    public NativeWait(ulong task, ulong token, Action<Status, ulong> answered)
    {
        (_task, _token, _answered) = (task, token, answered);
        Dispatcher.Waits[token] = this;
        // Its token may have come before it was listed.
        Poll();
    }

    /// <summary>The final status and result of a native function that waits.</summary>
    public static async ValueTask<(Status, ulong)> AnswerAsync(Status status, ulong result, ulong token, CancellationToken cancel)
    {
        if (status.Checked() != Status.Pending)
        {
            return (status, result);
        }
        var answer = new TaskCompletionSource<(Status, ulong)>(TaskCreationOptions.RunContinuationsAsynchronously);
        var wait = new NativeWait(result, token, (status, result) => answer.SetResult((status, result)));
        using var cancelling = cancel.UnsafeRegister(_ => _ = wait.Cancel() && answer.TrySetCanceled(cancel), null);
        (status, result) = await answer.Task.ConfigureAwait(false);
        return status >= Status.Ok ? (status, result) : throw new InvalidOperationException($"A wait in fleetcap ended as {status}.");
    }

    public void Poll()
    {
        lock (this)
        {
            if (_task != 0 && Native.Poll(_task, out var result) is var status and not Status.Pending)
            {
                Cancel();
                _answered(status, result);
            }
        }
    }

    /// <summary>False if it was over already.</summary>
    public bool Cancel()
    {
        lock (this)
        {
            Dispatcher.Waits.TryRemove(_token, out _);
            return Native.Free(Interlocked.Exchange(ref _task, 0)) == Status.Ok;
        }
    }
}
