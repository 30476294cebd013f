from plait._cli.main import app

app(prog_name="plait")
