import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

/** Post.java URL BYTES TIMES: prints the status and fleetcap's refusal, or else the body, of each POST. */
public class Post {
    public static void main(String[] args) throws Exception {
        var body = HttpRequest.BodyPublishers.ofByteArray(new byte[Integer.parseInt(args[1])]);
        var request = HttpRequest.newBuilder(URI.create(args[0])).POST(body).build();
        var client = HttpClient.newHttpClient();
        for (int sent = 0; sent < Integer.parseInt(args[2]); sent++) {
            var response = client.send(request, HttpResponse.BodyHandlers.ofString());
            var refusal = response.headers().firstValue("Fleetcap-Rejected");
            System.out.println(response.statusCode() + " " + refusal.orElse(response.body()));
        }
    }
}
