using System.Reflection;
using Tests;

switch (args)
{
    case ["test", var program]:
        Node.Program = program;
        return await RunTestsAsync();
    case ["pod", var options]:
        new ScriptedPod(options).Run();
        return 0;
    case ["bench", var program]:
        Node.Program = program;
        await Benchmark.RunAsync();
        return 0;
    default:
        Console.Error.WriteLine("usage: Tests test FLEETCAP | bench FLEETCAP | pod OPTIONS");
        return 2;
}

// A test is a public static method of a class whose name ends in Tests.
static async Task<int> RunTestsAsync()
{
    var classes = Assembly.GetExecutingAssembly().GetTypes().Where(type => type.Name.EndsWith("Tests"));
    var (passed, failed) = (0, 0);
    foreach (var test in classes.SelectMany(type => type.GetMethods(BindingFlags.Public | BindingFlags.Static)))
    {
        try
        {
            await ((Task)test.Invoke(null, null)!).WaitAsync(2 * Patience);
            passed++;
        }
        catch (Exception error)
        {
            Console.WriteLine($"FAILED {test.Name}: {error}");
            failed++;
        }
    }
    Console.WriteLine($"{passed} passed, {failed} failed");
    return passed > 0 && failed == 0 ? 0 : 1;
}
