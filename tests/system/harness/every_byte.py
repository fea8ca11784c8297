"""What tests/programs/every_byte.c prints when it has done everything."""


def every_byte_report(link_mtu: int, rc_only: bool = False) -> str:
    mtus = [mtu for mtu in (256, 512, 1024, 2048, 4096) if mtu < link_mtu]
    counts = {"RC": 208} if rc_only else {"RC": 208, "UC": 152}
    rows = [(kind, mtu, count) for mtu in mtus for kind, count in counts.items()]
    rows += [] if rc_only else [("UD", mtus[-1], 44)]
    return "".join(f"{kind}, MTU {mtu}: {count} transfers matched\n" for kind, mtu, count in rows)
