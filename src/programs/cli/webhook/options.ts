import type { Command } from "commander";
import { parseKeyType } from "../../../core/x509/key.ts";
import { parseSecretKeys } from "../../../features/webhook/plan/key-names.ts";
import {
  DEFAULT_CA_SECRET,
  DEFAULT_SECRET,
  type WebhookRequest,
  type WebhookSettings,
  webhookSettings,
} from "../../../features/webhook/plan/settings.ts";
import type { ClusterOptions } from "../options/cluster.ts";
import { durationOption, HELP_GROUPS, listOption, parsedOption } from "../options/common.ts";

export interface WebhookOptions extends ClusterOptions, Omit<WebhookRequest, "namespace" | "sans"> {
  readonly san?: readonly string[];
}

/** The options that install and ensure share, so that both can be given the same ones. */
export function addWebhookOptions(command: Command): Command {
  return command
    .optionsGroup("Certificates and Secrets:")
    .option("--secret <name>", "the Secret of the serving certificate", DEFAULT_SECRET)
    .option("--ca-secret <name>", "the Secret of the CA", DEFAULT_CA_SECRET)
    .option("--require-ca", "use your own CA from --ca-secret, and never create one")
    .addOption(
      parsedOption(
        "--secret-keys <cert,key,ca>",
        "the Secret's keys that the server reads, if they are not tls.crt, tls.key and ca.crt",
        parseSecretKeys,
      ),
    )
    .addOption(listOption("--san <name>", "another DNS name or IP address for the certificate"))
    .addOption(durationOption("--validity <duration>", "the serving certificate's lifetime (default: 1y)"))
    .addOption(durationOption("--ca-validity <duration>", "the CA's lifetime (default: 10y)"))
    .addOption(
      durationOption(
        "--grace <duration>",
        "how long a replaced CA stays trusted; it must exceed the time that a mounted Secret takes to update (default: 5m)",
      ),
    )
    .addOption(parsedOption("--key-type <type>", "such as RSA-2048 or ECDSA-P384 (default: ECDSA-P256)", parseKeyType))
    .optionsGroup(HELP_GROUPS.general);
}

export function settingsFrom(options: WebhookOptions, namespace: string): WebhookSettings {
  return webhookSettings({ ...options, namespace, sans: options.san });
}
