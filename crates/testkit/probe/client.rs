//! Asking.

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, TcpStream};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::attempt::{Attempt, Ports, Target, collect};
use crate::{Result, SINK};

/// How long each round waits for the targets that are expected to answer.
const ROUNDS: [Duration; 5] = [millis(200), millis(400), millis(800), millis(1600), millis(3200)];
/// How much longer the others get. The expected ones have shown by then how slow the machine is.
const GRACE: Duration = millis(250);
const INTERVAL: Duration = millis(10);
/// Less than the second after which TCP sends again, which would credit an old attempt with a new state.
const SILENCE: Duration = millis(750);
const WAIT_TIMEOUT: Duration = Duration::from_secs(240);

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn try_all(words: &[&str], ports: &mut Ports) -> Result<()> {
    let names: Vec<&str> = words.iter().map(|word| word.trim_start_matches('+')).collect();
    let targets = names.iter().map(|name| name.parse()).collect::<Result<Vec<Target>>>()?;
    let as_expected = |attempts: &[Attempt]| {
        attempts.iter().zip(words).all(|(attempt, word)| attempt.is_answered() || !word.starts_with('+'))
    };
    let mut attempts: Vec<Attempt> = targets.iter().map(|_| Attempt::Refused).collect();
    for round in ROUNDS {
        for (attempt, target) in attempts.iter_mut().zip(&targets).filter(|(attempt, _)| !attempt.is_answered()) {
            *attempt = Attempt::start(target, ports)?;
        }
        collect(&mut attempts, Instant::now() + round, as_expected);
        if as_expected(&attempts) {
            break;
        }
    }
    collect(&mut attempts, Instant::now() + GRACE, |attempts| attempts.iter().all(Attempt::is_answered));
    let answered = names.iter().zip(&attempts).filter(|(_, attempt)| attempt.is_answered());
    println!("answered: {}", answered.map(|(name, _)| *name).collect::<Vec<_>>().join(" "));
    Ok(())
}

pub fn pump(address: IpAddr, seconds: f64) -> Result<()> {
    let mut stream = TcpStream::connect_timeout(&(address, SINK).into(), WAIT_TIMEOUT)?;
    stream.set_write_timeout(Some(WAIT_TIMEOUT))?;
    stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
    let block = vec![0; 1 << 18];
    let started = Instant::now();
    let mut sent = 0;
    while started.elapsed().as_secs_f64() < seconds {
        sent += stream.write(&block)?;
    }
    // The sink closes once it has read everything, so bytes that are still in buffers do not count early.
    stream.shutdown(Shutdown::Write)?;
    stream.read_to_end(&mut Vec::new())?;
    println!("{:.0}", sent as f64 / started.elapsed().as_secs_f64());
    Ok(())
}

/// Attempts overlap, so the time is as fine as their interval although silence takes much longer to show.
pub fn await_state(target: &Target, open: bool, ports: &mut Ports) -> Result<()> {
    println!("ready");
    let started = Instant::now();
    let mut attempts = Vec::new();
    let mut times = Vec::new();
    let began = loop {
        if started.elapsed() > WAIT_TIMEOUT {
            return Err("the state did not come".into());
        }
        let now = Instant::now();
        times.push((now, SystemTime::now()));
        attempts.push(Attempt::start(target, ports)?);
        collect(&mut attempts, now + INTERVAL, |_| false);
        let silent = times.iter().take_while(|(began, _)| now - *began > SILENCE).count();
        let first = attempts.iter().position(Attempt::is_answered);
        let last = attempts.iter().rposition(Attempt::is_answered);
        let settled = match (open, first.zip(last)) {
            (true, Some((first, _))) => break times[first].1,
            (true, None) => silent,
            // What went unanswered before an answer was lost, not denied.
            (false, Some((_, last))) => last + 1,
            (false, None) if silent > 0 => break times[0].1,
            (false, None) => 0,
        };
        attempts.drain(..settled);
        times.drain(..settled);
    };
    println!("{:.6}", began.duration_since(UNIX_EPOCH)?.as_secs_f64());
    Ok(())
}
