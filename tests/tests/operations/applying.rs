//! Limits as code, and changes on record.

use std::fs;

use fleetcap_tests::real::*;

use crate::{FLEETCAP, assert_says, cli, outcome};

const FILE: &str = "limits:
  - name: vendor
    max_concurrent: 50
    per_key_max: 10
    key_overrides: {\"7\": 20}
  - name: inventory-db
    max_concurrent: 30
    lease_ttl: 1.5s
    classes:
      - {name: interactive, reserved: 24, lendable: 12}
      - {name: background, reserved: 6, max: 12}
";
const UNCHANGED: &str = "0 created, 0 changed, 0 deleted, 2 unchanged\n";

async fn apply(fleet: &Fleet, contents: impl AsRef<[u8]>, flags: &str) -> Result<String, String> {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("limits.yaml"), contents).unwrap();
    cli(fleet, &format!("apply -f {} {flags}", dir.path().join("limits.yaml").display())).await
}

async fn everything(fleet: &Fleet) -> [String; 2] {
    [cli(fleet, "limit list --output json").await.unwrap(), cli(fleet, "limit history").await.unwrap()]
}

#[tokio::test]
async fn a_file_applied_twice_changes_nothing_and_nor_does_an_invalid_one() {
    let fleet = Fleet::start(FLEETCAP, 3).await;
    assert_says(
        &apply(&fleet, FILE, "").await.unwrap(),
        &["created vendor\n  max_concurrent: 50\n", "2 created"],
    );
    let before = everything(&fleet).await;
    assert_eq!(apply(&fleet, FILE, "--prune").await.unwrap(), UNCHANGED);

    let changed = FILE.replace("50", "51");
    for (file, words) in [
        (changed.replace("lease_ttl", "lease_tll"), ["limits.yaml:8:", "lease_tll"]),
        (changed.replace("inventory-db", "vendor"), ["limits.yaml:6: limits[1].name", "also on line 2"]),
        (changed.replace("30", "-1"), ["limits.yaml:7: limits[1].max_concurrent", "whole number"]),
        (changed.replace("30", "030"), ["limits.yaml:7:", "leading zero"]),
        (changed.replace("30", "29"), ["limits.yaml:6: limits[1].classes", "reserve 30"]),
        (changed.replace("1.5s", "10"), ["limits.yaml:8:", "with a unit"]),
        (changed.replace("1.5s", "2h"), ["limits.yaml:6: limits[1].lease_ttl", "not allowed"]),
        (
            changed.replace("    max_concurrent: 30\n", ""),
            ["limits.yaml:6: limits[1].max_concurrent", "required"],
        ),
        (
            changed.replace("lease_ttl: 1.5s", "maxConcurrent: 31"),
            ["limits.yaml:6: limits[1]", "duplicate field `max_concurrent`"],
        ),
        (changed.replace("20}", "20, \"7\": 21}"), ["limits.yaml:5:", "7"]),
        (format!("{changed}---\nlimits: [{{name: vendor}}]\n"), ["limits.yaml:13:", "also on line 2"]),
        (format!("{changed}---\nlimits:\n"), ["limits.yaml", "use []"]),
        (changed.replace("1.5s", "5M"), ["limits.yaml:8:", "write 5m"]),
        (changed.replace("    per_key", "  \u{a0}\u{a0}per_key"), ["limits.yaml:4:", "no-break space"]),
        (changed.replace("    per_key", "    // tenants\n    per_key"), ["limits.yaml:4:", "use #"]),
        (changed.replace("name: vendor", "name:\u{a0}vendor"), ["limits.yaml:", "no-break space"]),
        (
            changed.replace("name: vendor", "name: Vendor"),
            ["limits.yaml:2: limits[0].name: \"Vendor\" contains", ". _ -\n"],
        ),
        (changed.replace("51", "51 // licence"), ["limits.yaml:3:", "use #"]),
        ("PK\x03\x04\0\0".into(), ["limits.yaml", "binary file"]),
        ("limits:\n".into(), ["limits.yaml", "use []"]),
        (String::new(), ["limits.yaml", ""]),
        ("#".repeat(9 << 20), ["limits.yaml", "larger than 8 MiB"]),
    ] {
        assert_says(&apply(&fleet, file, "--prune").await.unwrap_err(), &words);
    }
    let huge = apply(&fleet, changed.replace("vendor", &"v".repeat(4_000_000)), "").await.unwrap_err();
    assert!(
        huge.len() < 1_000 && huge.contains("limits.yaml:2:") && huge.contains("4000000 bytes long"),
        "{huge:.2000}"
    );
    let rehearsal =
        apply(&fleet, "limits: [{name: vendor, max_concurrent: 40}]", "--prune --dry-run").await.unwrap();
    assert_says(
        &rehearsal,
        &["max_concurrent: 50 → 40", "per_key_max: 10 → none", "deleted inventory-db", "dry run"],
    );
    assert_eq!(everything(&fleet).await, before);

    assert_says(
        &apply(&fleet, "limits: [{name: vendor, max_concurrent: 40}]", "").await.unwrap(),
        &["1 changed, 0 deleted"],
    );
    assert_eq!(fleet.limit().await.per_key_max, None);
    assert_says(&apply(&fleet, "limits: []", "--prune").await.unwrap(), &["2 deleted"]);
}

#[tokio::test]
async fn a_file_as_people_save_it_means_the_same() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    apply(&fleet, FILE, "").await.unwrap();
    let json = r#"{"limits": [{"name": "vendor", "maxConcurrent": "50", "perKeyMax": 10, "keyOverrides": {"7": 20}, "classes": null},
        {"name": "inventory-db", "maxConcurrent": 30.0, "leaseTtl": "1.500s", "onOutage": "stop", "classes": [
            {"name": "background", "reserved": 6, "max": 12}, {"name": "interactive", "reserved": 24, "lendable": 12, "share": 1}]}]}"#;
    for saved in [
        format!("\u{feff}---\r\n# ours\r\n{}", FILE.replace('\n', "  # why\r\n")).into_bytes(),
        format!("\u{feff}{FILE}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        FILE.replace("lendable: 12", "lendable: &dozen 12")
            .replace("max: 12", "max: *dozen")
            .replace("50", "'50'")
            .replace('"', "")
            .into(),
        FILE.replace("- name: vendor", "- <<: {name: vendor, per_key_max: 3}").into(),
        format!("---\n{}---\n# none\n", FILE.replace("  - name: inv", "---\nlimits:\n  - name: inv")).into(),
        FILE.replace("    lease_ttl", "    on_outage: STOP\n    mode: Enforce\n    lease_ttl").into(),
        json.into(),
    ] {
        assert_eq!(apply(&fleet, saved, "--prune").await.unwrap(), UNCHANGED);
    }
}

#[tokio::test]
async fn a_pipeline_can_tell_drift_by_the_status_and_is_warned_before_a_limit_in_use_is_pruned() {
    let (fleet, dir) = (Fleet::start(FLEETCAP, 1).await, tempfile::tempdir().unwrap());
    apply(&fleet, FILE, "").await.unwrap();
    let (_pod, path) = (fleet.embed("pod").await, dir.path().join("limits.yaml"));
    for (file, status, warnings) in
        [(FILE, 0, 0), (&FILE.replace("50", "51"), 3, 0), ("limits: []", 3, 1), ("limits: [", 1, 0)]
    {
        fs::write(&path, file).unwrap();
        let output =
            fleet.cli(&["apply", "-f", path.to_str().unwrap(), "--prune", "--dry-run", "--exit-code"]).await;
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(
            (output.status.code(), said.matches("warning: ").count()),
            (Some(status), warnings),
            "{said}"
        );
        assert_eq!(said.contains("vendor is not in the file, but has live pods (1)"), warnings > 0);
    }
}

#[tokio::test]
async fn flags_and_grpc_take_words_in_any_case_and_flags_refuse_an_ambiguous_time() {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    cli(&fleet, "limit set vendor --max-concurrent 1 --on-outage HOLD").await.unwrap();
    let limit = fleet
        .set(fleetcap_proto::v1::SetLimitRequest { mode: Some("Observe".into()), ..Default::default() })
        .await;
    assert_eq!([limit.on_outage, limit.mode], ["hold", "observe"]);
    for line in ["limit set vendor --grace 5M", "run --limit vendor --max-wait 1h5M"] {
        assert_says(&cli(&fleet, line).await.unwrap_err(), &["5m for minutes"]);
    }
    let huge = cli(&fleet, &format!("limit get {}", "v".repeat(100_000))).await.unwrap_err();
    assert!(huge.len() < 1_000 && huge.contains("100000 bytes long"), "{huge:.2000}");
}

#[tokio::test]
async fn what_list_prints_is_taken_back_whatever_its_names_and_however_many() {
    let (fleet, copy) = (Fleet::start(FLEETCAP, 3).await, Fleet::start(FLEETCAP, 1).await);
    let many: String =
        (0..5_000).map(|n| format!("  - {{name: \"{n:050}\", max_concurrent: {n}, grace: 90s}}\n")).collect();
    apply(&fleet, format!("{FILE}{many}"), "").await.unwrap();
    let keys = ["<<", "null", "a\u{202e}b", "\\0", " a: #b\"\\ ", "\u{1b}[2J\n\u{85}\u{202e}é🙂"]
        .map(|key| format!("--key-overrides={key}=1"));
    let set =
        ["limit", "set", "null", "--max-concurrent=1"].into_iter().chain(keys.iter().map(String::as_str));
    outcome(fleet.cli(&set.collect::<Vec<_>>()).await).unwrap();
    let listed = cli(&fleet, "limit list --output yaml").await.unwrap();
    assert!(!listed.contains(['\u{1b}', '\u{202e}']));
    assert_says(&apply(&copy, &listed, "").await.unwrap(), &["5003 created"]);
    assert_eq!(cli(&copy, "limit list --output yaml").await.unwrap(), listed);

    for change in
        ["limit set inventory-db --max-concurrent 5", "limit set vendor --max-concurrent 5 --for 1h"]
    {
        cli(&fleet, change).await.unwrap();
    }
    let listed = cli(&fleet, "limit list --output yaml").await.unwrap();
    assert_eq!(
        apply(&fleet, listed, "--prune").await.unwrap(),
        "0 created, 0 changed, 0 deleted, 5003 unchanged\n"
    );
    assert_eq!(cli(&fleet, "limit history").await.unwrap().lines().count(), 1 + 5_005);
}

#[tokio::test]
async fn an_override_reverts_after_a_failover_and_all_of_it_is_on_record() {
    let mut fleet = Fleet::start(FLEETCAP, 3).await;
    assert_says(
        &cli(&fleet, "limit set vendor --max-concurrent 5 --for 1h").await.unwrap_err(),
        &["no limit called"],
    );
    fleet.set_cap(50).await;
    let _pod = fleet.embed("pod\u{1b}[2J").await;
    cli(&fleet, &format!("lease evict {}", fleet.limit().await.leases[0].id)).await.unwrap();
    assert_says(
        &cli(&fleet, "limit set vendor --max-concurrent 10 --for 3s").await.unwrap(),
        &["reverts at 20"],
    );
    let leader = fleet.cluster.leader().await.unwrap();
    fleet.cluster.nodes[leader].kill().await;
    fleet.limit_when("the revert", |limit| limit.max_concurrent() == 50 && limit.reverts_at.is_none()).await;
    cli(&fleet, "limit delete vendor").await.unwrap();

    let history = cli(&fleet, "limit history vendor").await.unwrap();
    let expected = [
        ["anonymous", "deleted"],
        ["(fleetcap)", "10 → 50"],
        ["changed", "50 → 10"],
        ["evicted", "pod\\u{1b}[2J"],
        ["created", "50"],
    ];
    assert_eq!(history.lines().count(), 1 + expected.len(), "{history}");
    history.lines().skip(1).zip(expected).for_each(|(line, words)| assert_says(line, &words));
}
