//! Plans a save and a load for thousands of simulated ranks, and counts what that costs each rank.

use shardkeep_comm::Link;
use shardkeep_format::Catalog;
use shardkeep_tests::agreement::Traffic;
use shardkeep_tests::allocations::Counting;
use shardkeep_tests::giant::{Imaginary, Job, Sharding, holders};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const SIZES: [usize; 3] = [4096, 8192, 16_384];
const ROUNDS: usize = 5;
const COLUMNS: [&str; 6] =
    ["seconds", "memory MB", "traffic MB", "meeting MB", "messages", "sockets"];

fn median(mut numbers: Vec<f64>) -> f64 {
    numbers.sort_by(f64::total_cmp);
    numbers[numbers.len() / 2]
}

/// Each size's costs to rank 0 and to the last rank. The ranks between pass on what rank 0 does.
/// Returns the catalogs.
fn saves(sharding: Sharding) -> [Catalog; 3] {
    let jobs = SIZES.map(|size| Job::new(size, sharding));
    let agreements = std::thread::scope(|scope| {
        jobs.each_ref().map(|job| scope.spawn(|| job.agree())).map(|it| it.join().unwrap())
    });
    for is_first in [true, false] {
        let (mut before, ranks) = (None, SIZES.map(|size| if is_first { 0 } else { size - 1 }));
        // The sizes take turns, so that a slow spell of the machine falls on all.
        let plan =
            |at: usize| agreements[at].plan_on(ranks[at]).map(|it| (it.time, it.memory)).unwrap();
        let rounds = [(); ROUNDS].map(|()| [0, 1, 2].map(plan));
        for (at, (agreement, rank)) in agreements.iter().zip(ranks).enumerate() {
            let Traffic { messages, bytes } = agreement.traffic[rank];
            // Over TCP: the listener, and a connection each way with each neighbour.
            let sockets = 1 + 2 * Link::neighbours_of(rank, SIZES[at]).count();
            let seconds = median(rounds.iter().map(|it| it[at].0.as_secs_f64()).collect());
            let [memory, traffic, meeting] =
                [rounds[0][at].1, bytes, agreement.meeting[rank].bytes].map(|it| it as f64 / 1e6);
            let costs = [seconds, memory, traffic, meeting, messages as f64, sockets as f64];
            print!("{:>8} {:6} {rank:6}", format!("{sharding:?}"), SIZES[at]);
            for (cost, earlier) in costs.into_iter().zip(before.replace(costs).unwrap_or(costs)) {
                print!(" {cost:8.3} {:4.2}x", cost / earlier);
            }
            println!();
        }
    }
    agreements.map(|it| it.plan_on(0).unwrap().catalog)
}

fn main() {
    println!("Simulated: Llama 405B with Adam. Each figure has its growth from half the ranks.");
    println!(
        "Seconds are a rank's own computing, as the median of {ROUNDS}, with no network or disk."
    );
    println!("sharding  ranks   rank{}", COLUMNS.map(|it| format!("{it:>15}")).concat());
    let [catalogs, ..] = [Sharding::Rules, Sharding::Boxes, Sharding::Fsdp1].map(saves);

    let loader = Job::new(12_288, Sharding::Rules);
    println!(
        "\nThe commit on rank 0, and a load by one rank of {}. Each rank has one file.",
        loader.size
    );
    println!(" ranks   commit  load's plan  manifest MB  files opened");
    for (size, catalog) in SIZES.into_iter().zip(catalogs) {
        let job = Job::new(size, Sharding::Rules);
        let (checkpoint, committing) = Imaginary::save(catalog);
        let ((opened, planning), needed) =
            (checkpoint.load(&loader, 5000), holders(&job, &loader, 5000));
        assert!(opened.is_subset(&needed));
        let [committing, planning] = [committing, planning].map(|it| it.as_secs_f64());
        let (megabytes, opened, needed) =
            (checkpoint.manifest.len() as f64 / 1e6, opened.len(), needed.len());
        println!(
            "{size:6}  {committing:7.4}  {planning:11.4}  {megabytes:11.2}  {opened} of the {needed} that hold any of its part"
        );
    }
}
