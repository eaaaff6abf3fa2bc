//! A test's end of a [scripted pod](fleetcap_tests::real::scripted), in any language.

use std::{collections::BTreeMap, process::Stdio};

use fleetcap_tests::real::{Fleet, LIMIT, metric, scripted, wait_for, within};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout},
};

use crate::{FLEETCAP, command, dotnet, python};

#[derive(Clone, Copy, Debug)]
pub enum Sdk {
    Rust,
    Python,
    Dotnet,
}

pub struct ScriptedPod {
    process: Child,
    lines: Lines<BufReader<ChildStdout>>,
    /// By id.
    answers: BTreeMap<u64, Value>,
    last_id: u64,
}

impl Sdk {
    pub fn pod(self, fleet: &Fleet) -> ScriptedPod {
        self.pod_with(fleet, json!({ "name": "pod" }))
    }

    pub fn pod_with(self, fleet: &Fleet, mut options: Value) -> ScriptedPod {
        options["servers"] = fleet.cluster.servers().into();
        options["vendor"] = fleet.vendor.address().to_string().into();
        let (mut command, first) = match self {
            Self::Rust => (command(FLEETCAP), scripted::SUBCOMMAND),
            Self::Python => (python::with_package(), "client-sdk/python/tests/programs/scripted_pod.py"),
            Self::Dotnet => (dotnet::runner(), "pod"),
        };
        command.args([first, &options.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let lines = BufReader::new(process.stdout.take().unwrap()).lines();
        ScriptedPod { process, lines, answers: BTreeMap::new(), last_id: 0 }
    }
}

impl ScriptedPod {
    /// Gives its id.
    pub async fn begin(&mut self, mut order: Value) -> u64 {
        self.last_id += 1;
        order["id"] = self.last_id.into();
        self.send(order).await;
        self.last_id
    }

    pub async fn answer(&mut self, id: u64) -> Value {
        while !self.answers.contains_key(&id) {
            let line = within(self.lines.next_line()).await.unwrap().expect("the pod has exited");
            let answer: Value = serde_json::from_str(&line).expect(&line);
            self.answers.insert(answer["id"].as_u64().unwrap(), answer);
        }
        self.answers.remove(&id).unwrap()
    }

    pub async fn ask(&mut self, order: Value) -> Value {
        let id = self.begin(order).await;
        self.answer(id).await
    }

    /// How a call ended.
    pub async fn call(&mut self, order: Value) -> Value {
        self.ask(order).await["ended"].take()
    }

    pub async fn cancel(&mut self, id: u64) {
        self.send(json!({ "id": id, "cancel": true })).await;
        assert_eq!(self.answer(id).await["ended"], "cancelled");
    }

    /// Waits for one of the usual limit's series, such as `queued`.
    pub async fn until_metric(&mut self, name: &str, value: u32) {
        let series = format!("fleetcap_{name}{{limit=\"{LIMIT}\"}}");
        let read = async || {
            let answer = self.ask(json!({ "metrics": true })).await;
            metric(answer["metrics"].as_str()?, &series).filter(|it| *it == f64::from(value))
        };
        wait_for(&format!("{series} to be {value}"), read).await;
    }

    pub async fn exit(mut self) {
        self.process.stdin = None;
        let status = within(self.process.wait()).await.unwrap();
        assert!(status.success(), "{status}");
    }

    async fn send(&mut self, order: Value) {
        self.process.stdin.as_mut().unwrap().write_all(format!("{order}\n").as_bytes()).await.unwrap();
    }
}
