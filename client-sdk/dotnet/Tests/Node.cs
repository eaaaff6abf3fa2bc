using System.Diagnostics;
using System.Net;
using System.Net.Sockets;

namespace Tests;

/// <summary>A real node with one limit, called vendor.</summary>
public sealed class Node : IDisposable
{
    private readonly DirectoryInfo _data = Directory.CreateTempSubdirectory();
    private readonly Process _process;

    private Node()
    {
        // An address of this process's own, so that no other test's connection can take the port meanwhile.
        var host = $"127.201.{Environment.ProcessId / 250 % 250}.{(Environment.ProcessId % 250) + 1}";
        using (var listener = new TcpListener(IPAddress.Parse(host), 0))
        {
            listener.Start();
            Address = $"{listener.LocalEndpoint}";
        }
        _process = Run($"serve --listen {Address} --http-listen {host}:0 --data-dir {_data.FullName}");
    }

    public static string Program { get; set; } = "";

    public string Address { get; }

    public static async Task<Node> StartAsync(string settings)
    {
        var node = new Node();
        await Eventually(() =>
        {
            using var command = Run($"limit set vendor {settings} --server {node.Address}");
            command.WaitForExit();
            return command.ExitCode == 0;
        });
        return node;
    }

    public void Kill() => _process.Kill();

    public void Dispose()
    {
        Kill();
        _process.WaitForExit();
        _data.Delete(recursive: true);
    }

    private static Process Run(string line)
    {
        var start = new ProcessStartInfo(Program, line.Split(' ')) { RedirectStandardOutput = true, RedirectStandardError = true };
        var process = Process.Start(start)!;
        process.BeginOutputReadLine();
        process.BeginErrorReadLine();
        return process;
    }
}
