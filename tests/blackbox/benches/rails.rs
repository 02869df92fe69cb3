//! How much of two unequal rails one connection uses, as `ofi-nccl bench` measures it between two
//! network namespaces.

use std::process::ExitCode;
use std::thread;

use ofi_blackbox::{Host, Network, built, library, output_of};
use serde_json::Value;

const GOAL: f64 = 0.85;
const OPTIONS: &str = "bench --only=bandwidth --sizes=128K,512K,1M,4M --duration=1 --rounds=3 \
    --json --ranks=2 --rendezvous=10.0.0.1";

fn main() -> ExitCode {
    if let Some(obstacle) = Network::obstacle() {
        panic!("this needs network namespaces: {obstacle}");
    }
    let mut met = true;
    println!("rails, Mbit/s   message, KiB   Mbit/s   of the sum");
    for rates in [[2000, 500], [500, 2000]] {
        for result in measure(rates)["results"].as_array().unwrap() {
            let kib = result["size"].as_u64().unwrap() >> 10;
            let megabits = result["plugin"]["bytes_per_second"].as_f64().unwrap() * 8e-6;
            let share = megabits / f64::from(rates[0] + rates[1]);
            let [first, second] = rates;
            let percent = 100.0 * share;
            println!("{first:>6} + {second:<4} {kib:>14} {megabits:>8.0} {percent:>11.1}%");
            met &= share >= GOAL;
        }
    }
    let verdict = if met { "met" } else { "missed" };
    println!("The goal of {}% is {verdict}.", 100.0 * GOAL);
    ExitCode::from(u8::from(!met))
}

fn measure(rates: [u32; 2]) -> Value {
    let network = Network::new(rates.len());
    for (rail, rate) in rates.into_iter().enumerate() {
        network.shape(rail, rate);
    }
    let json = thread::scope(|scope| {
        scope.spawn(|| rank(&network.b, 1));
        rank(&network.a, 0)
    });
    serde_json::from_str(&json).unwrap()
}

fn rank(host: &Host, rank: usize) -> String {
    let mut command = host.command(built("ofi-nccl"));
    command.args(OPTIONS.split_whitespace());
    command.arg(format!("--rank={rank}"));
    command.arg("--plugin").arg(library());
    output_of(command.env("NCCL_SOCKET_IFNAME", "a,b"))
}
