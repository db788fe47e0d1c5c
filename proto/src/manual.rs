//! Man pages and shell completions, made from a program's own command line.

use std::path::PathBuf;
use std::{fs, io};

use clap::Command;
use clap_complete::Shell;

#[derive(clap::Subcommand)]
pub enum Manual {
    /// Print a shell completion script
    Completions {
        /// The shell that is to read it
        shell: Shell,
    },
    /// Write a man page for each command into a directory
    ManPages {
        /// The directory to write into
        directory: PathBuf,
    },
}

impl Manual {
    pub fn write(self, mut program: Command) -> io::Result<()> {
        match self {
            Self::Completions { shell } => {
                let (name, mut script) = (program.get_name().to_owned(), Vec::new());
                clap_complete::generate(shell, &mut program, name, &mut script);
                crate::terminal::say(String::from_utf8_lossy(&script));
                Ok(())
            }
            Self::ManPages { directory } => {
                fs::create_dir_all(&directory)?;
                clap_mangen::generate_to(program, directory)
            }
        }
    }
}
