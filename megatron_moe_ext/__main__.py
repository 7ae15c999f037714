from megatron_moe_ext.cli import main

main(prog_name="moe-ext")
