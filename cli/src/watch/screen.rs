//! Redraws a block of text in place, with no terminal mode to restore afterwards.

use std::io::{self, IsTerminal, Write};

use crossterm::{
    cursor::MoveToPreviousLine,
    queue,
    style::Print,
    terminal::{self, Clear, ClearType, DisableLineWrap, EnableLineWrap},
};

pub struct Screen {
    live: bool,
    lines_drawn: u16,
}

impl Screen {
    pub fn new() -> Self {
        Self { live: io::stdout().is_terminal(), lines_drawn: 0 }
    }

    /// Otherwise the output is piped, and each drawing follows the last.
    pub fn is_live(&self) -> bool {
        self.live
    }

    /// How many lines a drawing may have. What scrolls off the top, or wraps, could not be drawn over.
    pub fn rows(&self) -> usize {
        if self.live {
            terminal::size()
                .ok()
                .and_then(|(_, rows)| usize::from(rows).checked_sub(1))
                .filter(|rows| *rows > 0)
                .unwrap_or(23)
        } else {
            usize::MAX
        }
    }

    pub fn draw(&mut self, text: &str) -> io::Result<()> {
        if !self.live {
            return writeln!(io::stdout(), "{text}");
        }
        let room = self.rows() - 1;
        let mut lines: Vec<_> = text.lines().map(String::from).collect();
        if lines.len() > room + 1 {
            let hidden = lines.split_off(room).len();
            lines.push(format!("… and {hidden} more lines"));
        }
        let mut frame = Vec::new();
        if self.lines_drawn > 0 {
            queue!(frame, MoveToPreviousLine(self.lines_drawn))?;
        }
        queue!(frame, DisableLineWrap)?;
        for line in &lines {
            queue!(frame, Clear(ClearType::CurrentLine), Print(line), Print("\n"))?;
        }
        queue!(frame, EnableLineWrap, Clear(ClearType::FromCursorDown))?;
        self.lines_drawn = lines.len() as u16;
        io::stdout().write_all(&frame)?;
        io::stdout().flush()
    }

    /// Leaves what is drawn where it is, so that the next drawing goes below.
    pub fn keep(&mut self) {
        self.lines_drawn = 0;
    }
}
