// post.mjs URL BYTES TIMES: prints the status and fleetcap's refusal, or else the body, of each POST.
const [url, size, times] = process.argv.slice(2);
for (let sent = 0; sent < Number(times); sent++) {
  const response = await fetch(url, { method: "POST", body: "x".repeat(Number(size)) });
  const body = await response.text();
  console.log(`${response.status} ${response.headers.get("fleetcap-rejected") ?? body}`);
}
