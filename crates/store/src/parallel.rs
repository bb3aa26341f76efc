//! Many small requests at once, so that a slow store's latency is not paid for each.

use std::sync::Mutex;

const MOST_THREADS: usize = 16;
/// Starting a thread takes longer than a request to a local disk.
const ITEMS_PER_THREAD: usize = 4;

/// The results of `request` for each item, in order, or else the first failure.
pub fn in_parallel<T: Send, U: Send, E: Send>(
    items: Vec<T>,
    request: impl Fn(T) -> Result<U, E> + Sync,
) -> Result<Vec<U>, E> {
    let threads = items.len().div_ceil(ITEMS_PER_THREAD).min(MOST_THREADS);
    let (items, results) = (Mutex::new(items.into_iter().enumerate()), Mutex::new(Vec::new()));
    let items = || items.lock().expect("no request runs under the lock");
    let next = || items().next();
    let worker = || {
        while let Some((number, item)) = next() {
            let result = request(item);
            if result.is_err() {
                items().by_ref().for_each(drop);
            }
            results.lock().expect("no request runs under the lock").push((number, result));
        }
    };
    std::thread::scope(|scope| {
        // A thread that cannot be started leaves its share to the others.
        (1..threads).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, worker)));
        worker();
    });
    let mut results = results.into_inner().expect("no request runs under the lock");
    results.sort_unstable_by_key(|it| it.0);
    results.into_iter().map(|it| it.1).collect()
}
