from ferrule._cli import main

main(prog_name="ferrule")
