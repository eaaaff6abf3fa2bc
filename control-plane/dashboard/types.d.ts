// The messages of fleetcap.v1 in protobuf's JSON, as far as the page reads them. Empty lists and zeros may be missing.

interface Use {
  granted: number;
  inFlight: number;
  waiting: number;
  demand: number;
}

interface Usage extends Use {
  name?: string;
  refused?: string;
}

interface Lease {
  id: string;
  pod?: string;
  state: string;
  permits: number;
  inFlight: number;
  waiting: number;
  demand: number;
  expiresIn: string;
  program?: string;
  waited?: string;
}

interface PermitStates {
  inUse: number;
  idle: number;
  recalling: number;
  silent: number;
  free: number;
  overCap: number;
  reclaimedIn?: string;
}

interface Activity {
  callRate: number;
  callTime?: string;
  waitTime: string;
  usualCallRate?: number;
  usualCallTime?: string;
  admitted: number;
  refused: number;
  ok: number;
  pushedBack: number;
  failed: number;
  timedOut: number;
}

interface LimitEvent {
  time: string;
  kind: string;
  text: string;
}

interface Limit extends Use {
  name: string;
  maxConcurrent?: number;
  maxRate?: string;
  rateMargin?: string;
  rateInForce?: string;
  counts?: string;
  also?: string[];
  linkedFrom?: string[];
  leaseTtl: string;
  grace: string;
  onOutage: string;
  fairness?: string;
  onPushback?: string;
  classes?: { name: string; reserved: number; lendable: number; max?: number }[];
  perKeyMax?: number;
  keyOverrides?: Record<string, number>;
  pods: number;
  keys: number;
  leases?: Lease[];
  classUsage?: Usage[];
  busiestKeys?: Usage[];
  revertsAt?: string;
  asOf: string;
  condition: string;
  summary: string;
  permitStates: PermitStates;
  recentlyRefused: number;
  activity?: Activity;
  softTarget?: number;
  pausedFor?: string;
  pausedKeys?: number;
  keyPauses?: { key?: string; pausedFor: string }[];
  clusterWarning?: string;
  events?: LimitEvent[];
}

interface Sample {
  time: string;
  maxConcurrent?: number;
  granted?: number;
  inFlight?: number;
  demand?: number;
  softTarget?: number;
  paused?: boolean;
  leases?: Lease[];
}

interface Batch {
  limits?: Limit[];
  deleted?: string[];
  timeline?: { samples?: Sample[]; events?: LimitEvent[] };
}

interface Cluster {
  leader?: string;
  term?: string;
  members?: Member[];
}

interface Member {
  nodeId: string;
  address?: string;
  httpAddress?: string;
  role: string;
  reachable?: boolean;
  lag?: number;
  version?: string;
}
