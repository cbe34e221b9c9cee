// The types of the admin API's responses. Only `tsc` reads this file. It is not served.

interface Call {
  time: string;
  task: string | null;
  call: string;
  parent: string | null;
  chain: string[];
  caller: string | null;
  subject: string | null;
  agent: string | null;
  method: string | null;
  capability: string | null;
  housekeeping: boolean;
  args: Record<string, unknown>;
  reason: string | null;
  decision: "allow" | "deny" | "hold" | "would_deny";
  code: string | null;
  cause: string | null;
  sources?: Source[];
  where_from?: string[];
  account?: Ground[] | null;
  stopped_by?: { kind: string; at: string[]; text: string | null };
  about?: string;
  count?: number;
  rule: string | null;
  flagged: string[];
  policies: string[];
  outcome: "succeeded" | "failed" | "not_dispatched" | "unknown";
  result: string | null;
  duration_ms: number | null;
  answers?: Record<string, unknown>;
  approval?: string;
  approved_by?: string[];
  scores?: Record<string, number | null>;
  operator?: string;
  fuzzing?: boolean;
  evidence?: { time: string; outcome: string; result: string };
  cursor?: string;
}

interface Ground {
  is_outdated?: boolean;
  stops: boolean;
  heading: string;
  at: string[];
  text?: string | null;
}

interface Source {
  arg: string;
  seen: { in: string }[];
  untrusted_by?: string[];
}

interface GatheredTask {
  calls: Call[];
  has_replicas: boolean;
  replicas: number | null;
  answered: number;
}

interface Me {
  operator: string;
  observing: boolean;
  has_replicas: boolean;
}

interface CallPage {
  calls: Call[];
  next: string | null;
  damaged: number;
}

interface Edge {
  from: string;
  to: string;
  granted: string[];
  more_granted: number;
  allowed: number;
  held: number;
  refused: number;
}

interface Graph {
  agents: { name: string; starts_tasks: boolean }[];
  edges: Edge[];
  calls: number;
  oldest: string | null;
  calls_cut: boolean;
  grants_cut: boolean;
  unidentified: Record<string, number>;
}

/** A graph, with what the Graph page adds from other routes. */
interface GraphPage extends Graph {
  blocked: string[];
  lacksBlocks: boolean;
  isOneReplica: boolean;
}

interface Approval {
  id: string;
  time: string;
  expires: string;
  task: string | null;
  call: string;
  chain: string[];
  subject: string | null;
  capability: string | null;
  upstream: string;
  args: Record<string, unknown>;
  answers: Record<string, unknown> | null;
  args_cut: boolean;
  cut_values: string[];
  later_tasks: string[];
  reason: string | null;
  cause: string | null;
  sources: Source[];
  where_from: string[];
  account: Ground[];
  status: "pending" | "approved" | "denied";
  denied_by: string | null;
  awaited: string[];
  may_approve: boolean;
  may_deny: boolean;
  scores: Record<string, number | null>;
  rules: { rule: string; approvers: string[] | null; approved_by: string | null }[];
  task_so_far: Call[];
}

interface UnknownWrite {
  call: string;
  time: string;
  capability: string;
  task: string | null;
  rule: string;
}

interface Block {
  agent?: string;
  subject?: string;
  capability?: string;
  operator: string;
  time: string;
  reason: string | null;
  was_blocked?: boolean;
}

interface ChangedTool {
  capability: string;
  pinned: string;
  found: string;
  since: string;
  has_reviewed: boolean;
  difference: string[];
}

type Phase = "dns" | "tcp" | "tls" | "first_byte" | "reply" | "tool" | "total";

interface Run {
  name: string;
  status: "passed" | "failed" | "skipped";
  phase: string | null;
  message: string;
  timings: Record<Phase, number | null>;
  type: string;
  owner: string | null;
  region: string | null;
  time: string;
  task: string | null;
  warnings: string[];
  details: string[];
  delegation?: { runs: number; claimed: number; verified: number; unknown: number };
  snapshot: string | null;
}

interface Series {
  name: string;
  region: string | null;
  results: Run[];
}

interface VariantCounts {
  tasks: number;
  ended: number;
  completed: number;
  errors: number;
  needed_a_person: number;
}

interface Canary {
  agent: string;
  url: string;
  percent: number;
  min_tasks: number;
  stage: "running" | "paused" | "rolled_back";
  time: string | null;
  by: string | null;
  reason: string | null;
  stable: VariantCounts;
  canary: VariantCounts;
}

interface Candidate {
  since: string;
  calls: number;
  different: number;
  missed: number;
  unsure: Record<string, number>;
  shifts: {
    count: number;
    before: string;
    after: string;
    chain: string[];
    capability: string;
    cause: string | null;
  }[];
}

/** The argument of every view function. `signal` is aborted when the operator leaves the view. */
interface ViewContext {
  argument: string;
  params: URLSearchParams;
  signal: AbortSignal;
  memory: Memory;
}

/** What a view gets back when the operator returns to it through the browser's history. */
interface Memory {
  loaded?: Loaded<unknown>;
  isPaused?: boolean;
}

interface Loaded<T> {
  data: T;
  time: string;
}

type Child = Node | string | number | false | null | undefined | Child[];
type Attributes = Record<string, string | number | boolean | null | undefined | EventListener>;

interface JSON {
  rawJSON?(text: string): object;
  isRawJSON?(value: unknown): boolean;
}
