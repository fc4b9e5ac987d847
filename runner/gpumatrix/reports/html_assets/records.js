// The audit, the waivers, and what everything ran on.

const FINDINGS = {
  "never-ran": "These were skipped, or lacked their GPUs, on every target of this report.",
  "no-group": "No group runs these.",
  "other-cuda": "These groups loaded another CUDA version than the matrix states.",
  "no-gpu-use": "No test in these groups touched the GPU.",
  "hidden-skip": "These skipped in a way that pytest takes for a pass.",
  "stale-waiver": "These waivers can go, or need renewing.",
  leak: "These left a process running.",
  "reuse-miss": "These failed, and --reuse would have left them out.",
};

function auditView() {
  const finding = ({ test, target, group, detail, blocking }) => [
    [test && testName(test), h("div.small", [target, group].filter(Boolean).join("/"))],
    [blocking && tag("blocks --strict", "bad"), " ", prose(detail)],
  ];
  const kinds = [...groupBy(report.audit, (each) => each.kind)].map(([kind, findings]) => {
    findings.sort((one, other) => other.blocking - one.blocking);
    return section(
      `${kind} (${number(findings.length)})`,
      note(FINDINGS[kind]),
      table(["What", "Detail"], findings, finding),
    );
  });
  // A result only has its waiver's reason, so the table cannot tell two with one reason apart.
  function covered(reason, count) {
    const words = count ? plural(count, "failure") : "no failure";
    const alike = report.waivers.filter((each) => each.reason === reason && each.waived);
    return count && alike.length === 1 ? h("a", { href: testsAddress({ waiver: reason }) }, words) : words;
  }
  const waiver = ({ test, reason, targets, groups, until, expired, waived }) => [
    testName(test),
    prose(reason),
    dotted(targets.join(", "), groups.join(", ")) || "everywhere",
    [until ?? "no end", " ", expired && tag("expired", "bad")],
    covered(reason, waived),
  ];
  return [
    kinds.length ? kinds : section("Audit", h("div.card.empty", "The audit found nothing.")),
    section(
      "Waivers",
      report.waivers.length
        ? table(["Tests", "Reason", "Where", "Until", "Covers"], report.waivers, waiver, 50)
        : h("div.card.empty", "The matrix has none."),
    ),
  ];
}

function environmentView() {
  const same = (cell) =>
    JSON.stringify([
      [cell.target, cell.runtime, cell.image, cell.image_digest],
      [cell.python, cell.packages, cell.stated_cuda, cell.cuda_libraries],
    ]);
  const settings = [
    ...groupBy(
      report.cells.filter((cell) => cell.runtime),
      same,
    ).values(),
  ];
  function setting(cells) {
    const { target, runtime, image, image_digest: digest, python, packages } = cells[0];
    const installed = report.packageSets[packages];
    const versions = h(
      "ul.packages",
      installed.map(([name, version]) => h("li.id", `${name} ${version}`)),
    );
    const { stated_cuda: stated, loaded_cuda: loaded, cuda_libraries: libraries } = cells[0];
    const differs = stated && stated !== loaded;
    return [
      [h("strong", target), h("div.small", cells.map((cell) => cell.group).join(", "))],
      runtime,
      [h("span.id", image), h("div.small.id", digest)],
      python,
      loaded && [loaded, differs && ` (stated: ${stated})`, h("div.small", Object.keys(libraries).join(", "))],
      installed.length > 0 && h("details", h("summary", plural(installed.length, "package")), versions),
    ];
  }
  const card = (gpu) => [
    [gpu.name, h("div.small.id", gpu.uuid)],
    gpu.capability,
    memory(gpu.memory_mib),
    gpu.driver,
    gpu.cuda,
    gpu.host,
  ];
  const run = (each) => [
    moment(each.started),
    each.host,
    each.shard?.join("/"),
    each.runtime,
    h("span.id", each.commit?.slice(0, 10)),
  ];
  return [
    gpus.size > 0 &&
      section(
        "GPUs",
        table(["GPU", "Capability", "Memory", "Driver", "Driver's CUDA", "Host"], [...gpus.values()], card, 50),
      ),
    settings.length > 0 &&
      section("Images", table(["Where", "Runtime", "Image", "Python", "Loaded CUDA", "Installed"], settings, setting, 50)),
    section("Runs", table(["Started", "Host", "Shard", "Runtime", "Commit"], report.runs, run, 50)),
  ];
}

addView("audit", { title: "Audit", draw: auditView, count: report.audit.length });
addView("environment", { title: "Environment", draw: environmentView });
