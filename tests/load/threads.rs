//! Measures how many calls a second the gateway decides and records on one thread and on two, with no
//! sockets. Run it as `cargo run --release --example threads`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{BoxFuture, try_join_all};
use http::{Request, Response};
use reachgate_client::connection::Transport;
use reachgate_gateway::body::full_body;
use reachgate_gateway::gateway::Gateway;
use reachgate_gateway::proxy::InProcess;
use reachgate_gateway::settings::Deployment;
use reachgate_gateway::upstream::{Dispatch, ResponseFuture, Upstream};

type Error = Box<dyn std::error::Error + Send + Sync>;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const ROUNDS: usize = 7;
const CALLERS: usize = 64;
const RUN_TIME: Duration = Duration::from_secs(1);
const CALL: &str = r#"{"jsonrpc": "2.0", "id": 1, "method": "stock", "params": {"sku": "SKU-1042",
    "quantity": 3, "note": "The customer asks whether this can still be sent today."}}"#;
const REPLY: &str = r#"{"jsonrpc": "2.0", "id": 1, "result": {"answer": "in stock"}}"#;
const CONFIGURATION: &str = "version: 1
agents:
  web: {auth: {token: web-token}, starts_tasks: true}
  shop:
    url: http://127.0.0.1:9
    protocol: jsonrpc
    capabilities:
      stock:
        effect: read
        params: {sku: {type: string, pattern: '^SKU-[0-9]+$'}, quantity: integer, note: string}
grants: {from: web, allow: shop/stock}
rules: {name: pace, kind: rate, calls: shop/stock, by: caller, limit: 1000000000, per: 1m}";

struct CannedReply;

impl Upstream for CannedReply {
    fn send(&self, _dispatch: Dispatch) -> ResponseFuture<'_> {
        Box::pin(async { Ok(Response::new(full_body(REPLY.into()))) })
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

async fn call_until(gateway: InProcess, end: Instant) -> Result<u32, Error> {
    let mut calls = 0;
    while Instant::now() < end {
        let request = Request::post("/shop")
            .header("authorization", "Bearer web-token")
            .header("content-type", "application/json");
        let reply = gateway.send(request.body(Bytes::from(CALL))?).await?;
        if reply.body() != REPLY {
            return Err(format!("the call failed: {:?}", reply.body()).into());
        }
        calls += 1;
    }
    Ok(calls)
}

/// Calls a second, over as many gateways as are given. Gateways of their own show what the machine allows.
fn measure(threads: usize, gateways: usize) -> Result<f64, Error> {
    let folder = tempfile::tempdir()?;
    let run = |number: usize| {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(threads / gateways).enable_all().build()?;
        let path = folder.path().join(format!("{number}.yaml"));
        std::fs::write(&path, format!("{CONFIGURATION}\ndata_dir: data{number}"))?;
        let deployment = Arc::new(Deployment::load(&path).map_err(|error| error.to_string())?);
        let gateway = Arc::new(Gateway::open(deployment, Arc::new(CannedReply), None)?);
        let end = Instant::now() + RUN_TIME;
        let callers = (0..CALLERS / gateways)
            .map(|_| runtime.spawn(call_until(InProcess(Arc::clone(&gateway)), end)));
        runtime.block_on(try_join_all(callers))?.into_iter().sum::<Result<u32, Error>>()
    };
    let calls = std::thread::scope(|scope| {
        let runs: Vec<_> = (0..gateways).map(|number| scope.spawn(move || run(number))).collect();
        runs.into_iter()
            .map(|run| run.join().map_err(|_| "a thread panicked")?)
            .sum::<Result<u32, Error>>()
    })?;
    Ok(f64::from(calls) / RUN_TIME.as_secs_f64())
}

fn main() -> Result<(), Error> {
    println!(
        "| One thread | Two threads | Ratio | Ratio of two separate gateways |\n|---|---|---|---|"
    );
    for _ in 0..ROUNDS {
        let (one, two, apart) = (measure(1, 1)?, measure(2, 1)?, measure(2, 2)?);
        println!("| {one:.0} | {two:.0} | {:.2} | {:.2} |", two / one, apart / one);
    }
    Ok(())
}
