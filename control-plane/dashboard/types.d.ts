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

interface LimitEvent {
  time: string;
  kind: string;
  text: string;
}

interface Limit extends Use {
  name: string;
  maxConcurrent: number;
  leaseTtl: string;
  grace: string;
  onOutage: string;
  fairness?: string;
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
  events?: LimitEvent[];
}

interface Sample {
  time: string;
  maxConcurrent?: number;
  granted?: number;
  inFlight?: number;
  demand?: number;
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
  members?: { nodeId: string; address?: string; role: string; reachable?: boolean; lag?: number; version?: string }[];
}
