//! Tells whether a signal went to the wrapper's whole process group, as Ctrl-C and `kill %1` do.
//!
//! The job has then had it already, and many programs take a second one to mean "stop without cleaning up". Nothing
//! in a signal says who else got it, so another process in the group reports what it gets.

use std::{
    io::{self, Read, Write},
    process::{Child, Stdio},
    time::Duration,
};

use nix::{
    sys::signal::{SigSet, Signal, kill},
    unistd::getpid,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{ChildStdin, ChildStdout},
    time::timeout,
};

use super::{
    helper,
    signals::{Mask, passed_on},
};

/// The witness sends itself this when it is asked. Lower signals that are waiting are delivered first.
const LAST: Signal = Signal::SIGPROF;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Witness {
    process: Child,
    questions: ChildStdin,
    answers: ChildStdout,
}

impl Witness {
    pub fn start() -> io::Result<Self> {
        let mut process = helper("run-witness")?
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let (questions, answers) =
            process.stdin.take().zip(process.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self {
            process,
            questions: ChildStdin::from_std(questions)?,
            answers: ChildStdout::from_std(answers)?,
        })
    }

    /// The signals that it has got since it was last asked. One that does not answer is not asked again, since a
    /// signal twice is better than none.
    pub async fn ask(witness: &mut Option<Self>) -> SigSet {
        let Some(Self { questions, answers, .. }) = witness else { return SigSet::empty() };
        let ask = async {
            questions.write_u8(0).await?;
            answers.read_u64().await
        };
        match timeout(ANSWER_TIMEOUT, ask).await {
            Ok(Ok(answer)) => Mask(answer).signals(),
            _ => {
                witness.take().into_iter().for_each(Self::stop);
                SigSet::empty()
            }
        }
    }

    pub fn stop(mut self) {
        // A witness that has died has been reaped with the other children, and its id may be another's by now.
        if let Ok(None) = self.process.try_wait() {
            let _ = self.process.kill().and_then(|()| self.process.wait());
        }
    }
}

/// The witness itself. It ends when the wrapper's end of its input closes.
pub fn run() -> anyhow::Result<()> {
    SigSet::all().thread_block()?;
    while io::stdin().read(&mut [0])? > 0 {
        kill(getpid(), LAST)?;
        let waiting =
            std::iter::from_fn(|| (passed_on() | LAST).wait().ok().filter(|signal| *signal != LAST));
        io::stdout().write_all(&Mask::of(waiting.collect()).0.to_be_bytes())?;
        io::stdout().flush()?;
    }
    Ok(())
}
