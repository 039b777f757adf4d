from d4pg.cli import run

if __name__ == "__main__":
    run()
