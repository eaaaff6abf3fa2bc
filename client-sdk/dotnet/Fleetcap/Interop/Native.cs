using System.Runtime.InteropServices;

namespace Fleetcap.Interop;

/// <summary>The functions of fleetcap.h, which describes them.</summary>
internal static unsafe partial class Native
{
    public const uint AbiVersion = 2;
    private const string Library = "fleetcap_ffi";
    private const StringMarshalling Utf8 = StringMarshalling.Utf8;

    [LibraryImport(Library, EntryPoint = "fleetcap_abi_version")]
    public static partial uint LibraryVersion();

    [LibraryImport(Library, EntryPoint = "fleetcap_last_error")]
    public static partial nint LastError();

    [LibraryImport(Library, EntryPoint = "fleetcap_client_new")]
    public static partial Status NewClient(Pair* settings, nuint count, out ulong client);

    [LibraryImport(Library, EntryPoint = "fleetcap_client_shutdown")]
    public static partial Status ShutDown(ulong client, ulong queue, ulong token, out ulong result);

    [LibraryImport(Library, EntryPoint = "fleetcap_bulkhead_new", StringMarshalling = Utf8)]
    public static partial Status NewBulkhead(ulong client, string limit, Pair* settings, nuint count, out ulong bulkhead);

    [LibraryImport(Library, EntryPoint = "fleetcap_wait_for_lease")]
    public static partial Status WaitForLease(ulong bulkhead, ulong queue, ulong token, out ulong result);

    [LibraryImport(Library, EntryPoint = "fleetcap_acquire")]
    public static partial Status Acquire(ulong bulkhead, byte* key, uint cost, ulong queue, ulong token, ulong* result);

    [LibraryImport(Library, EntryPoint = "fleetcap_try_acquire")]
    public static partial Status TryAcquire(ulong bulkhead, byte* key, uint cost, ulong* result);

    [LibraryImport(Library, EntryPoint = "fleetcap_release")]
    public static partial Status Release(ulong permit, Ending ending, ulong* receipt);

    [LibraryImport(Library, EntryPoint = "fleetcap_wait_for_loss")]
    public static partial Status WaitForLoss(ulong permit, ulong queue, ulong token, out ulong result);

    [LibraryImport(Library, EntryPoint = "fleetcap_settle")]
    public static partial Status Settle(ulong permitOrReceipt, uint actual);

    [LibraryImport(Library, EntryPoint = "fleetcap_record", StringMarshalling = Utf8)]
    public static partial Status Record(ulong permit, string outcome, double retryAfter);

    [LibraryImport(Library, EntryPoint = "fleetcap_reader_new")]
    public static partial Status NewReader(Pair* settings, nuint count, out ulong reader);

    [LibraryImport(Library, EntryPoint = "fleetcap_read_response")]
    public static partial Status ReadResponse(ulong reader, ulong permit, ushort status, Pair* headers, nuint count);

    [LibraryImport(Library, EntryPoint = "fleetcap_queue_new")]
    public static partial Status NewQueue(out ulong queue);

    [LibraryImport(Library, EntryPoint = "fleetcap_queue_take")]
    public static partial Status TakeTokens(ulong queue, uint waitMs, Span<ulong> tokens, nuint capacity, out nuint count);

    [LibraryImport(Library, EntryPoint = "fleetcap_task_poll")]
    public static partial Status Poll(ulong task, out ulong result);

    [LibraryImport(Library, EntryPoint = "fleetcap_get_text", StringMarshalling = Utf8)]
    public static partial Status GetText(ulong handle, string name, Span<byte> buffer, nuint capacity, out nuint length);

    [LibraryImport(Library, EntryPoint = "fleetcap_get_number", StringMarshalling = Utf8)]
    public static partial Status GetNumber(ulong handle, string name, out double number);

    [LibraryImport(Library, EntryPoint = "fleetcap_logs_start")]
    public static partial Status StartLogs(ulong queue, ulong token);

    [LibraryImport(Library, EntryPoint = "fleetcap_logs_next")]
    public static partial Status NextLog(out ulong line);

    [LibraryImport(Library, EntryPoint = "fleetcap_free")]
    public static partial Status Free(ulong handle);

    [LibraryImport(Library, EntryPoint = "fleetcap_exit")]
    public static partial void Exit();

    /// <summary>Call it on the thread that got the status, which has the error's text.</summary>
    public static Status Checked(this Status status) => status >= Status.Ok ? status : throw ErrorOf(status);

    private static Exception ErrorOf(Status status) => status switch
    {
        Status.BadHandle => new ObjectDisposedException(null, "This fleetcap object has been disposed."),
        Status.BadArgument => new ArgumentException(Marshal.PtrToStringUTF8(LastError())),
        _ => new InvalidOperationException(Marshal.PtrToStringUTF8(LastError())),
    };
}

internal enum Status { Failed = -3, BadArgument, BadHandle, Ok, Pending, Refused }

internal enum Ending : uint { Completed, Broken, Cancelled, TimedOut, PastDeadline, LeaseLost }

internal readonly record struct Pair(nint Name, nint Value);
