"""python -m benchmarks.tables RESULTS: print the manual's tables from a benchmark's results."""

import sys

import pandas as pd

from benchmarks.harness import load_rows

PEERS = {
    "plink2": "PLINK 2",
    "plink1.9": "PLINK 1.9",
    "PCAone": "PCAone",
    "gemma": "GEMMA",
    "python3": "bio2zarr",
    "Rscript SKAT after": "PLINK 2, then SKAT",
    "Rscript SKAT": "SKAT",
    "Rscript mclust": "mclust",
}
SHAPES = ("n500", "n40000", "missing", "subset", "array", "own")


def format_number(x):
    if pd.isna(x):
        return ""
    for minimum, format_spec in (20, ",.0f"), (3, ".1f"), (1, ".2f"):
        if x >= minimum:
            return format(x, format_spec)
    return f"{x:.2g}"


def format_ratios(results, column="ratio"):
    """Format each row's ratio, rounded down near 1, in italics if it misses its target."""
    text = (results[column] * 100 // 1 / 100).map(format_number).astype(str)
    return text.mask(results[column] < results["target"], "*" + text + "*")


def get_peer_name(peer):
    return next((name for prefix, name in PEERS.items() if str(peer).startswith(prefix)), "")


def print_table(titles, columns):
    """Print the features that have a value in a column other than the target."""
    table = pd.DataFrame(columns).reindex(titles.index).fillna("")
    table = table[table.drop(columns="Target", errors="ignore").ne("").any(axis=1)]
    lines = [["Feature", *table], ["---"] * (1 + table.shape[1])]
    lines += [[titles[name], *cells] for name, cells in zip(table.index, table.values, strict=True)]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n")


def main(path):
    results = pd.read_table(path).drop_duplicates(
        ["row", "shape", "threads", "avx512"], keep="last"
    )
    titles = pd.Series({name: row.title for name, row in load_rows().items()})
    targets = pd.Series({name: f"{r.target:g}" for name, r in load_rows().items() if r.target})
    titles = pd.concat([titles[targets.index], titles.drop(targets.index)])

    def select_results(shape, threads=1, avx512=True):
        is_selected = (results[["shape", "threads", "avx512"]] == [shape, threads, avx512]).all(
            axis=1
        )
        return results[is_selected].set_index("row")

    def format_times(one_thread):
        return {
            "Call, s": one_thread["call_s"].map(format_number),
            "Command, s": one_thread["command_s"].map(format_number),
            "Command, MB": one_thread["command_mb"].map(format_number),
            "Fastest peer": one_thread["peer"].map(get_peer_name),
            "Peer, s": one_thread["peer_s"].map(format_number),
            "Ratio": format_ratios(one_thread),
        }

    def format_thread_ratios(shape):
        """Format the ratios on one and two threads, or the seconds where no peer ran."""
        cells = [
            format_ratios(r).mask(
                r["ratio"].isna(), r["call_s"].map(format_number).astype(str) + " s"
            )
            for r in (select_results(shape, 1), select_results(shape, 2))
        ]
        return pd.concat(cells, axis=1).fillna("").apply(" / ".join, axis=1).str.removesuffix(" / ")

    one_thread, two_threads, tenfold, haswell = (
        select_results("main"),
        select_results("main", 2),
        select_results("tenfold"),
        select_results("main", avx512=False),
    )
    two_thread_columns = {
        "Call on two, s": two_threads["call_s"].map(format_number),
        "Ratio on two": format_ratios(two_threads),
    }
    print_table(
        titles,
        format_times(one_thread)
        | two_thread_columns
        | {"Target": targets, "Agreement": one_thread["agreement"]},
    )
    print_table(
        titles,
        {"Target": targets}
        | {f"`{s}`": format_thread_ratios(s) for s in SHAPES if len(select_results(s))},
    )
    commands = {"Command's ratio": format_ratios(tenfold, "command_ratio")}
    commands["On two"] = format_ratios(select_results("tenfold", 2), "command_ratio")
    print_table(titles, format_times(tenfold) | commands | {"Target": targets})
    limited = one_thread.dropna(subset="limit")
    distance = (limited["call_s"] / limited["limit_s"]).map(format_number)
    bound = {"Limit": limited["limit"], "At the limit, s": limited["limit_s"].map(format_number)}
    print_table(titles, bound | {"Call, times that": distance})
    slowdown = (haswell["call_s"] / one_thread["call_s"]).map(format_number)
    print_table(
        titles,
        {
            "Call, s": haswell["call_s"].map(format_number),
            "Times as long": slowdown,
            "Ratio": format_ratios(haswell),
        },
    )


if __name__ == "__main__":
    main(sys.argv[1])
