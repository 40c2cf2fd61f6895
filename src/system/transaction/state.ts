// The state folder, as transactions use it.
export * from "../host/state-folder.ts";
