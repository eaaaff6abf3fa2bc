using System.Diagnostics;
using System.Runtime.CompilerServices;

namespace Tests;

/// <summary>Assertions, and ways to wait for them.</summary>
public static class Checks
{
    /// <summary>Far longer than anything should take.</summary>
    public static readonly TimeSpan Patience = TimeSpan.FromSeconds(60);

    public static void Equal<T>(T actual, T expected, [CallerArgumentExpression(nameof(actual))] string what = "")
    {
        if (!EqualityComparer<T>.Default.Equals(actual, expected))
        {
            throw new InvalidOperationException($"{what} is {actual}, and not {expected}");
        }
    }

    public static void True(bool condition, [CallerArgumentExpression(nameof(condition))] string what = "") => Equal(condition, true, what);

    public static async Task Throws<T>(Func<Task> work, string cause = "") where T : Exception
    {
        try
        {
            await work();
        }
        catch (T error) when (error.ToString().Contains(cause))
        {
            return;
        }
        throw new InvalidOperationException($"there was no {typeof(T).Name}");
    }

    public static async Task Eventually(Func<bool> condition, [CallerArgumentExpression(nameof(condition))] string what = "")
    {
        for (var clock = Stopwatch.StartNew(); !condition(); await Task.Delay(5))
        {
            True(clock.Elapsed < Patience, what);
        }
    }

    public static bool Collect()
    {
        GC.Collect();
        GC.WaitForPendingFinalizers();
        return true;
    }

    /// <summary>The sum of the series that have that text.</summary>
    public static double Metric(this FleetcapClient client, string name, string label = "") =>
        client.GetMetrics().Split('\n')
            .Where(line => line.StartsWith($"fleetcap_{name}{{") && line.Contains(label))
            .Sum(line => double.Parse(line.Split(' ')[^1]));

    public static FleetcapClient Local(int cap, TimeSpan? linger = null) =>
        new(new FleetcapOptions { IsLocal = true, LocalCaps = { ["vendor"] = cap }, CancelLinger = linger });
}
